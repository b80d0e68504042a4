"""What each study compares."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from lamer_jax.config import METHODS, PROMPTING_METHODS, Config
from lamer_jax.config.files import flatten
from lamer_jax.config.games import GAMES, PROBES
from lamer_jax.errors import LamerError

_TRAINED = tuple(name for name in METHODS if name not in PROMPTING_METHODS)
_GAMMAS = (0.0, 0.3, 0.6, 0.9)
_PROBE_GAMMAS = (0.1, 0.3, 0.5, 0.7, 0.9)
GAMMA_KEY = "credit.gamma_traj"
# Multiples of the config's values. Every method gets the same ones.
_GRID = {"optim.learning_rate": (1 / 3, 3), "loss.entropy_bonus": (5, 25)}
_DIVERSITY_TRIALS = 16
_ANCHOR = 0.3


@dataclasses.dataclass(frozen=True)
class Arm:
    """One row of a table: how an agent is trained, and what changes when it is evaluated."""

    agent: str  # a method, or the name of a scripted player
    condition: str = ""
    train: dict[str, Any] = dataclasses.field(default_factory=dict)
    test: dict[str, Any] = dataclasses.field(default_factory=dict)
    untrained: bool = False
    most_seeds: int | None = None  # It takes only the first so many of the study's.

    @property
    def scripted(self) -> bool:
        return self.agent not in METHODS


@dataclasses.dataclass(frozen=True)
class Study:
    title: str
    arms: Callable[[Config, Sequence[str]], list[Arm]]  # from the config and the agents
    methods: tuple[str, ...]  # unless others are asked for
    players: bool = False  # whether the scripted ones join them
    seeds: tuple[int, ...] = (0, 1)
    columns: tuple[str, ...] = ()  # metrics beside pass@k
    lamer_only: bool = False


def _main(config: Config, agents: Sequence[str]) -> list[Arm]:
    return [Arm(agent) for agent in agents]


def _tune(config: Config, agents: Sequence[str]) -> list[Arm]:
    if untrained := sorted(set(agents) & set(PROMPTING_METHODS)):
        raise LamerError(f"{untrained[0]} does not train, and has nothing to tune. Leave it out.")
    given = flatten(config)
    centre = {key: given[key] for key in _GRID}
    points = [centre] + [
        centre | {key: float(f"{given[key] * by:.2g}")} for key in _GRID for by in _GRID[key]
    ]
    named = {", ".join(f"{k.split('.')[1]} {v:g}" for k, v in p.items()): p for p in points}
    return [
        Arm(agent, name, point | {"eval.split": "validation"})
        for agent in agents
        for name, point in named.items()
    ]


def _gamma(config: Config, _: Sequence[str]) -> list[Arm]:
    return [Arm("lamer", f"gamma_traj {g:g}", {GAMMA_KEY: g}) for g in _GAMMAS]


def _exploration(config: Config, agents: Sequence[str]) -> list[Arm]:
    if config.env.name not in PROBES or config.train.mix:
        raise LamerError(
            f"Exact optima are known for one probe at a time: {', '.join(PROBES)}. Take a config "
            "such as signpost_tiny."
        )
    curve = [Arm("lamer", f"gamma_traj {g:g}", {GAMMA_KEY: g}, most_seeds=3) for g in _PROBE_GAMMAS]
    return _main(config, agents) + curve * ("lamer" in agents)


def _memory(config: Config, _: Sequence[str]) -> list[Arm]:
    kinds = ("both", "trajectories", "reflections", "none")
    return [Arm("lamer", f"trained with {kind}", {"trial.memory": kind}) for kind in kinds] + [
        Arm("lamer", f"both, tested {kind}", {"trial.memory": "both"}, {"eval.memory": kind})
        for kind in ("blank", "swapped")
    ]


def _credit(config: Config, _: Sequence[str]) -> list[Arm]:
    return [Arm("lamer", f"{rule} rule", {"credit.rule": rule}) for rule in ("paper", "release")]


def _warm_start(config: Config, _: Sequence[str]) -> list[Arm]:
    if not config.warm_steps:
        raise LamerError("This config has no warm start. Set train.warm_start, or take another.")
    free = {"loss.kl_weight": 0.0, "credit.rule": "paper"}
    return [
        Arm("lamer", "warm start alone", free | {"train.steps": 0}),
        Arm("lamer", "then RL", free),
        *(Arm("lamer", f"tested {k}", free, {"eval.memory": k}) for k in ("blank", "swapped")),
        Arm("lamer", f"RL with kl_weight {_ANCHOR}", free | {"loss.kl_weight": _ANCHOR}),
        Arm("lamer", "RL under the release rule", free | {"credit.rule": "release"}),
    ]


def _harder(config: Config, agents: Sequence[str]) -> list[Arm]:
    env = config.env
    if (key := GAMES[env.name].harder) is None or env.levels or config.train.mix:
        raise LamerError(
            "Only MineSweeper and generated Sokoban levels can be made harder. For ALFWorld's "
            "unseen kinds of task, or for a mix with eval.suites, run the study main."
        )
    counts = [getattr(env, key) + more for more in range(3)]
    return [Arm(a, f"{n} {key}", test={f"env.{key}": n}) for a in agents for n in counts]


def _attempts(config: Config, agents: Sequence[str]) -> list[Arm]:
    return [Arm(agent, test={"trial.attempts": 2 * config.trial.attempts}) for agent in agents]


def _diversity(config: Config, agents: Sequence[str]) -> list[Arm]:
    if config.train.mix:
        raise LamerError("Diversity is compared in one environment. Take a config with no mix.")
    tasks = max(config.eval.trials // 8, 1)
    test = {"eval.tasks": tasks, "eval.trials_per_task": _DIVERSITY_TRIALS}
    return [Arm("lamer", "untrained", test=test, untrained=True)] + [
        Arm(agent, test=test) for agent in agents
    ]


_PAIR, _LAMER = ("lamer", "gigpo"), ("lamer",)
_REPEATS = ("repeated_mistakes", "repeated_attempts")
STUDIES = {
    "tune": Study("Tuning on the validation split", _tune, _TRAINED, seeds=(100,)),
    "main": Study("Methods", _main, tuple(METHODS), True, (0, 1, 2), _REPEATS),
    "exploration": Study(
        "Exploration", _exploration, ("lamer", "memory_rl", "gigpo"), seeds=(0, 1, 2, 3, 4)
    ),
    "gamma": Study("The discount across attempts", _gamma, _LAMER, lamer_only=True),
    "memory": Study("Memory", _memory, _LAMER, columns=_REPEATS, lamer_only=True),
    "credit": Study("The rule of credit", _credit, _LAMER, lamer_only=True),
    "warm_start": Study("The warm start", _warm_start, _LAMER, False, (0, 1, 2), _REPEATS, True),
    "harder": Study("Harder tasks than in training", _harder, _PAIR, players=True),
    "attempts": Study("More attempts than in training", _attempts, _PAIR, players=True),
    "diversity": Study("Diversity", _diversity, _PAIR, True, columns=("diversity", *_REPEATS)),
}
