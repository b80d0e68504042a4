"""From a study's design to its arms."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lamer_jax.config import METHODS, PROMPTING_METHODS, Config
from lamer_jax.config.games import GAMES, PROBES
from lamer_jax.config.keys import check_key, is_section
from lamer_jax.errors import LamerError
from lamer_jax.studies.design import Design, Settings

MAX_ARMS = 1024
_WITHIN = ("env.args.", "train.mix.", "eval.suites.", "overlay")  # The config judges these itself.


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


def arms_of(design: Design, config: Config, agents: Sequence[str]) -> list[Arm]:
    """`config` is what relative values refer to."""
    _check_needs(design, config, agents)
    common = _dotted(design.set, config)
    if design.tunes:
        common = {"eval.split": "validation"} | common
    for key in (key for key, value in common.items() if isinstance(value, list)):
        if key not in ("train.mix", "eval.suites"):
            raise LamerError(f"Under set, {key} takes a single value. Move a list to vary.")
    common = {key: _value(key, value, config) for key, value in common.items()}
    varied, found = _dotted(design.vary, config), dict[tuple[str, str], Arm]()
    for arms in design.arms:
        chosen = [a for a in agents if arms.methods is None or a in arms.methods]
        for agent, grid in itertools.product(["lamer"] if arms.untrained else chosen, arms.train):
            grid, tests = _dotted(grid, config), _dotted(arms.test, config)
            for key in varied.keys() & (grid | tests | common).keys():
                raise LamerError(f"The study sets {key} itself. Do not vary it too.")
            _check_size(len(found), grid | tests | varied)
            for train, test, more in itertools.product(
                *(_points(each, config) for each in (grid, tests, varied))
            ):
                name = _name(arms.name, train | test, grid | tests)
                name = ", ".join(filter(None, (name, _name(None, more, varied))))
                own = common | train | more, test, arms.untrained, arms.first_seeds
                arm = Arm(agent, name, *own)
                if found.setdefault((agent, name), arm) != arm:
                    raise LamerError(f"Two arms of {agent} are called {name!r}. Name them apart.")
    if idle := [a for a in agents if a in METHODS and all(a != agent for agent, _ in found)]:
        used = dict.fromkeys(method for arms in design.arms for method in arms.methods or ())
        raise LamerError(f"This study varies {', '.join(used)} alone. Leave out {idle[0]}.")
    return list(found.values())


def _check_needs(design: Design, config: Config, agents: Sequence[str]) -> None:
    for key, wanted in design.needs.items():
        if bool(_setting(config, key)) != wanted:
            state = "set" if wanted else "unset"
            raise LamerError(f"This study needs a config with {key} {state}. Take another.")
    if design.tunes and (untrained := sorted(set(agents) & set(PROMPTING_METHODS))):
        raise LamerError(f"{untrained[0]} does not train, and has nothing to tune. Leave it out.")
    if design.figure == "optima" and (config.env.name not in PROBES or config.train.mix):
        raise LamerError(
            f"Exact optima are known for one probe at a time: {', '.join(PROBES)}. Take a config "
            "such as signpost_tiny."
        )


def _check_size(before: int, grid: Settings) -> None:
    if before + math.prod(len(v) for v in grid.values() if isinstance(v, list)) > MAX_ARMS:
        raise LamerError(f"This study has over {MAX_ARMS:,} arms. Vary fewer keys or values.")


def _dotted(settings: Mapping[str, Any], config: Config, prefix: str = "") -> Settings:
    """Sections may be nested. `difficulty` is the key that makes the config's game harder."""
    found: Settings = {}
    for name, value in settings.items():
        key = _difficulty(config) if prefix + name == "difficulty" else prefix + name
        if key in ("seed", "method"):
            raise LamerError(f"A study sets {key} itself. Use its {key}s, or --{key}s.")
        if is_section(key) and isinstance(value, Mapping):
            found |= _dotted(value, config, f"{key}.")
            continue
        if not key.startswith(_WITHIN):
            check_key(key, "the study")
        if isinstance(value, list) and not value:
            raise LamerError(f"The study has no value for {key}. List some.")
        found[key] = value
    return found


def _difficulty(config: Config) -> str:
    if (key := GAMES[config.env.name].harder) is None or config.env.levels or config.train.mix:
        raise LamerError(
            "Only MineSweeper and generated Sokoban levels can be made harder. For ALFWorld's "
            "unseen kinds of task, or for a mix with eval.suites, run the study main."
        )
    return f"env.{key}"


def _points(grid: Settings, config: Config) -> Iterator[Settings]:
    each = [
        [_value(k, x, config) for x in (v if isinstance(v, list) else [v])] for k, v in grid.items()
    ]
    return (dict(zip(grid, values, strict=True)) for values in itertools.product(*each))


def _value(key: str, value: Any, config: Config) -> Any:
    """`{times: 3}` and `{plus: 1}` are relative to the config's value, or to that `of` a key."""
    if not isinstance(value, Mapping) or key.startswith(("env.args", *_WITHIN)):
        return value
    base = _setting(config, str(value.get("of", key)))
    times, plus = value.get("times", 1), value.get("plus", 0)
    numbers = all(type(number) in (int, float) for number in (base, times, plus))
    if not numbers or value.keys() - {"times", "plus", "of"}:
        raise LamerError(
            f"The study gives {key} the value {value}. Give a plain one or, for a number that the "
            "config has, one like {times: 3} or {plus: 1}."
        )
    if isinstance(base, int):
        return max(math.floor(base * times + plus), min(base, 1))
    return base if (times, plus) == (1, 0) else float(f"{base * times + plus:.2g}")


def _setting(config: Config, key: str) -> Any:
    if key not in ("eval.trials", "train.trials"):
        check_key(key, "the study")
    return functools.reduce(getattr, key.split("."), config)


def _name(template: str | None, point: Settings, grid: Settings) -> str:
    """By default each key's last word and its value. `{key}` and `{value}` are of the last list."""
    words = [key.rpartition(".")[2] for key in point]
    shown = [
        (word if words.count(word) == 1 else key, _shown(value), isinstance(grid[key], list))
        for word, (key, value) in zip(words, point.items(), strict=True)
    ]
    if template is None:
        return ", ".join(f"{key} {value}" for key, value, _ in shown)
    for key, value, _ in [each for each in shown if each[2]][-1:]:
        return template.replace("{key}", key).replace("{value}", value)
    return template


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return getattr(value, "__name__", str(value))
