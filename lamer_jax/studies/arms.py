"""Expands a study's design into its arms."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lamer_jax.config import METHODS, PROMPTING_METHODS, Config
from lamer_jax.config.games import GAMES, PROBES
from lamer_jax.config.keys import check_key, is_section
from lamer_jax.config.overrides import flatten
from lamer_jax.errors import LamerError
from lamer_jax.studies.design import Arms, Design, Settings

MAX_ARMS = 1024
# The config itself checks the keys that start with these.
_UNCHECKED_PREFIXES = ("env.args.", "train.mix.", "eval.suites.", "overlay")


@dataclasses.dataclass(frozen=True)
class Arm:
    """One row of a table: how an agent is trained, and what changes when it is evaluated."""

    agent: str  # a method, or the name of a scripted player
    condition: str = ""
    train: dict[str, Any] = dataclasses.field(default_factory=dict)
    test: dict[str, Any] = dataclasses.field(default_factory=dict)
    untrained: bool = False
    most_seeds: int | None = None  # If set, the arm uses only this many of the study's first seeds.

    @property
    def label(self) -> str:
        """The arm's name in tables and figures: its agent and its condition."""
        return ", ".join(part for part in (self.agent, self.condition) if part)

    @property
    def scripted(self) -> bool:
        """Whether the agent is a scripted player rather than a method."""
        return self.agent not in METHODS


def arms_of(design: Design, config: Config, agents: Sequence[str]) -> list[Arm]:
    """Returns the arms of a design, for the methods and scripted players in `agents`.

    Relative values, such as `{times: 3}`, refer to `config`.
    """
    _check_needs(design, config, agents)
    common = _common_settings(design, config)
    varied = _dotted(design.vary, config)
    arms: dict[tuple[str, str], Arm] = {}
    for entry in design.arms:
        for agent, train in itertools.product(_agents_of(entry, agents), entry.train):
            train_grid = _dotted(train, config)
            test_grid = _dotted(entry.test, config)
            grid = train_grid | test_grid
            for key in varied:
                if key in grid or key in common:
                    raise LamerError(
                        f"The study sets {key} itself, so you cannot vary it. Remove it from vary "
                        "or --vary."
                    )
            _check_size(len(arms), grid | varied)
            for train_point, test_point, varied_point in itertools.product(
                _points(train_grid, config), _points(test_grid, config), _points(varied, config)
            ):
                entry_name = _name(entry.name, train_point | test_point, grid)
                varied_name = _name(None, varied_point, varied)
                name = ", ".join(part for part in (entry_name, varied_name) if part)
                arm = Arm(
                    agent,
                    condition=name,
                    train=common | train_point | varied_point,
                    test=test_point,
                    untrained=entry.untrained,
                    most_seeds=entry.first_seeds,
                )
                if arms.setdefault((agent, name), arm) != arm:
                    raise LamerError(
                        f"Two arms of {agent} are called {name!r}. Give them different names, for "
                        "example by putting {value} in the name."
                    )
    _check_methods_are_used(design, agents, {arm.agent for arm in arms.values()})
    return list(arms.values())


def _common_settings(design: Design, config: Config) -> Settings:
    """Returns the settings that every run of the study gets."""
    common = _dotted(design.set, config)
    if design.tunes:
        common = {"eval.split": "validation"} | common
    for key, value in common.items():
        if isinstance(value, list) and key not in ("train.mix", "eval.suites"):
            raise LamerError(
                f"The study gives {key} the list {value} under set, which takes single values. To "
                "compare these values, move the key to vary."
            )
    return {key: _value(key, value, config) for key, value in common.items()}


def _agents_of(entry: Arms, agents: Sequence[str]) -> list[str]:
    """Returns the agents that get arms from one entry of the design's `arms`."""
    if entry.untrained:
        return ["lamer"]
    return [agent for agent in agents if entry.methods is None or agent in entry.methods]


def _check_methods_are_used(design: Design, agents: Sequence[str], used: set[str]) -> None:
    """Raises if a method among `agents` has no arm."""
    unused = [agent for agent in agents if agent in METHODS and agent not in used]
    if unused:
        methods = dict.fromkeys(method for entry in design.arms for method in entry.methods or ())
        raise LamerError(
            f"This study has arms only for {', '.join(methods)}. Remove {unused[0]} from its "
            "methods."
        )


def _check_needs(design: Design, config: Config, agents: Sequence[str]) -> None:
    """Raises if the config or the agents do not suit the design."""
    for key, wanted in design.needs.items():
        check_key(key, "the study")
        if bool(config.get(key)) != wanted:
            state = "set" if wanted else "unset"
            raise LamerError(
                f"This study needs a config with {key} {state}. Choose another --config."
            )
    untrained = sorted(set(agents) & set(PROMPTING_METHODS))
    if design.tunes and untrained:
        raise LamerError(
            f"The method {untrained[0]} does not train, so it has nothing to tune. Remove it from "
            "the study's methods."
        )
    if design.figure == "optima" and (config.env.name not in PROBES or config.train.mix):
        raise LamerError(
            "This study needs exact optima, which are known only for a single probe "
            f"({', '.join(PROBES)}) without train.mix. Choose a config such as signpost_tiny."
        )


def _check_size(arms_so_far: int, grid: Settings) -> None:
    """Raises if the arms of `grid` would take the study over `MAX_ARMS`."""
    new_arms = math.prod(len(values) for values in grid.values() if isinstance(values, list))
    if arms_so_far + new_arms > MAX_ARMS:
        raise LamerError(f"This study has over {MAX_ARMS:,} arms. Vary fewer keys or values.")


def _dotted(settings: Mapping[str, Any], config: Config, prefix: str = "") -> Settings:
    """Returns settings under dotted keys, which it checks. Their sections may be nested.

    `difficulty` stands for the key that makes the config's game harder.
    """
    flat: Settings = {}
    for name, value in settings.items():
        key = _difficulty(config) if prefix + name == "difficulty" else prefix + name
        if key in ("seed", "method"):
            raise LamerError(
                f"A study cannot set or vary {key} like other keys. List the values under {key}s "
                f"in its file, or in --{key}s."
            )
        if is_section(key) and isinstance(value, Mapping):
            flat |= _dotted(value, config, f"{key}.")
            continue
        if not key.startswith(_UNCHECKED_PREFIXES):
            check_key(key, "the study")
        if isinstance(value, list) and not value:
            raise LamerError(f"The study gives {key} an empty list. List at least one value.")
        flat[key] = value
    return flat


def _difficulty(config: Config) -> str:
    """Returns the key that makes the config's game harder."""
    key = GAMES[config.env.name].harder
    if key is None or config.get("env.levels") or config.train.mix:
        raise LamerError(
            "Only MineSweeper, Signpost and generated Sokoban levels can be made harder. For "
            "ALFWorld's unseen kinds of task, or for a mix with eval.suites, run the study main."
        )
    return f"env.{key}"


def _points(grid: Settings, config: Config) -> Iterator[Settings]:
    """Returns each combination of the grid's values, with relative values resolved."""
    choices = []
    for key, given in grid.items():
        values = given if isinstance(given, list) else [given]
        choices.append([_value(key, value, config) for value in values])
    return (dict(zip(grid, values, strict=True)) for values in itertools.product(*choices))


def _value(key: str, value: Any, config: Config) -> Any:
    """Resolves a relative value, and returns any other value unchanged.

    `{times: 3}` and `{plus: 1}` are relative to the config's value of `key`, or of the key that
    `of` names. An integer is rounded down, and a changed float to two significant digits.
    """
    if not isinstance(value, Mapping) or key.startswith(("env.args", *_UNCHECKED_PREFIXES)):
        return value
    base = _setting(config, str(value.get("of", key)))
    times = value.get("times", 1)
    plus = value.get("plus", 0)
    all_numbers = all(type(number) in (int, float) for number in (base, times, plus))
    if not all_numbers or value.keys() - {"times", "plus", "of"}:
        raise LamerError(
            f"The study gives {key} the value {value}, which is not valid. Give a plain value. If "
            "the config has a number for this key, you can also write {times: 3} or {plus: 1}."
        )
    if isinstance(base, int):
        lowest = min(base, 1)  # A positive count stays positive.
        return max(math.floor(base * times + plus), lowest)
    if times == 1 and plus == 0:
        return base
    return float(f"{base * times + plus:.2g}")


def _setting(config: Config, key: str) -> Any:
    """Returns the config's value of a dotted key."""
    if key in ("eval.trials", "train.trials"):
        return config.get(key)
    check_key(key, "the study")
    return flatten(config)[key]


def _name(template: str | None, point: Settings, grid: Settings) -> str:
    """Returns the name of one point of a grid.

    Without a template, the name lists each key's last word and its value. Keys that share their
    last word are written in full. In a template, `{key}` and `{value}` refer to the last key for
    which the grid has a list.
    """
    last_words = [key.rpartition(".")[2] for key in point]
    labels = {}
    for key, word in zip(point, last_words, strict=True):
        labels[key] = word if last_words.count(word) == 1 else key
    if template is None:
        return ", ".join(f"{labels[key]} {_shown(value)}" for key, value in point.items())
    list_keys = [key for key in point if isinstance(grid[key], list)]
    if not list_keys:
        return template
    key = list_keys[-1]
    return template.replace("{key}", labels[key]).replace("{value}", _shown(point[key]))


def _shown(value: Any) -> str:
    """Returns a value as an arm's name shows it."""
    if isinstance(value, float):
        return f"{value:.12g}"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return getattr(value, "__name__", str(value))
