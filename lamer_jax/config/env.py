"""The settings of an environment. Each kind has a class, and `EnvConfig` is their union."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from lamer_jax.config.mapping import PlainMapping
from lamer_jax.config.section import Code, Count, Section, Text, setting

# The keys that several kinds have.
_NAME = (
    "The games `minesweeper` and `sokoban`, the probes `signpost`, `lockers` and `maze`, the "
    "text environments `webshop` and `alfworld`, the suites `gem` and `textarena`, a "
    "`dataset` with a grader, or `custom`: a game or text environment of your own."
)
_SIZE = setting(
    6, "Rows and columns, Sokoban's outer wall included. Smaller levels of a file are padded to it."
)
_REWARD = setting(
    "sparse",
    "`sparse`: 10 for a win. `shaped`: also the game's smaller rewards, and for an invalid "
    "reply −1 in MineSweeper, −0.1 in Sokoban; in WebShop, the score of a purchase that does "
    "not win.",
)
_DATA = setting(
    None,
    "WebShop's or ALFWorld's files, or a dataset's JSONL, CSV or Parquet file. Looked for like "
    "`env.levels`.",
)
_ID = setting(
    None,
    "`gem` and `textarena`: the game, by the package's name for it. `dataset`: in place of "
    "`env.data`, what Hugging Face's `load_dataset` is to load.",
)
_VERSION = setting(
    2,
    "Datasets, suites and level files: 1 gives the tasks and splits of lamer-jax 0.2.0. The "
    "runs that it has stored keep those.",
)
_ARGS = setting(
    PlainMapping(),
    "`custom` and the suites: the game's keyword arguments, as a mapping of plain values. "
    "`dataset`: those of `load_dataset`. An override may set one, as `env.args.NAME`.",
)

Size = Annotated[int, Field(ge=2, le=32)]
Reward = Literal["sparse", "shaped"]
Version = Annotated[int, Field(ge=1, le=2)]


class MineSweeperConfig(Section):
    """The settings of MineSweeper."""

    name: Literal["minesweeper"] = setting("minesweeper", _NAME)
    size: Size = _SIZE
    reward: Reward = _REWARD
    mines: Count = setting(3, "MineSweeper: 1 to size² − 2.")


class SokobanConfig(Section):
    """The settings of Sokoban, on generated levels or on the levels of a file."""

    name: Literal["sokoban"] = "sokoban"
    size: Size = _SIZE
    reward: Reward = _REWARD
    boxes: Count = setting(2, "Generated Sokoban levels: how many boxes.")
    min_solution: Count = setting(
        5, "Generated Sokoban levels: the fewest moves in a shortest solution."
    )
    max_solution: Count = setting(21, "And the most.")
    max_moves: Count = setting(30, "Sokoban: moves in an attempt.")
    moves_per_turn: Annotated[int, Field(ge=1, le=3)] = setting(3, "Sokoban: 1 to 3.")
    levels: Text | None = setting(
        None,
        "Sokoban: a level file, in place of generated levels. Looked for beside the config file, "
        "then in the current folder.",
    )
    version: Version = _VERSION

    @pydantic.model_validator(mode="after")
    def _a_file_has_no_generator(self) -> Self:
        for key in ("boxes", "min_solution", "max_solution"):
            if self.levels and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(
                    f"{key} has no effect on the levels of a file: remove it, or use another preset"
                )
        return self


class SignpostConfig(Section):
    """The settings of the probe Signpost."""

    name: Literal["signpost"] = "signpost"
    doors: Annotated[int, Field(ge=2, le=10)] = setting(6, "Signpost: 2 to 10.")
    sign_doors: Count = setting(
        1, "Signpost: how many doors the sign names, of which one is right. It must divide `doors`."
    )


class ProbeConfig(Section):
    """The settings of the other probes, which consist of a name alone."""

    name: Literal["lockers", "maze"]


class HostConfig(Section):
    """The settings that all environments in plain Python have."""

    name: str
    workers: Annotated[int, Field(ge=0, le=1024)] = setting(
        0, "Text environments: worker processes for each training process.", adjustable=True
    )
    timeout: Annotated[float, Field(gt=0, le=86_400)] = setting(
        60.0,
        "Seconds for one observation, with any construction, reset and replay that it needs.",
        adjustable=True,
    )
    max_failures: Count = setting(
        8, "Failed trials in one batch that stop the run.", adjustable=True
    )


class WebShopConfig(HostConfig):
    """The settings of WebShop."""

    name: Literal["webshop"] = "webshop"
    data: Text | None = _DATA
    reward: Reward = _REWARD
    goals: Literal["synthetic", "human"] = setting("synthetic", "WebShop: `synthetic` or `human`.")
    nouns: Literal["spacy", "rule"] | None = setting(
        None, "WebShop: `spacy` or `rule`. It has to be set."
    )
    split_by: Literal["goal", "product"] = setting(
        "goal", "WebShop: what is held out, `goal` or `product`."
    )
    products: Annotated[int, Field(ge=1, le=2**21)] | None = setting(
        None, "WebShop: the size of a synthetic catalogue, in place of `env.data`."
    )

    @pydantic.model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.nouns is None:
            raise ValueError("webshop needs a noun tagger: set env.nouns to spacy or rule")
        if self.data and self.products:
            raise ValueError("products makes up a catalogue: set it to null to use env.data")
        return self


class ALFWorldConfig(HostConfig):
    """The settings of ALFWorld."""

    name: Literal["alfworld"] = "alfworld"
    data: Text | None = _DATA
    train_on: Literal["train", "valid_seen"] = setting(
        "train", "ALFWorld: or `valid_seen`, for a copy without the training games."
    )


class SuiteConfig(HostConfig):
    """The settings of a game of GEM or TextArena."""

    name: Literal["gem", "textarena"]
    id: Text | None = _ID
    version: Version = _VERSION
    args: PlainMapping = _ARGS

    @pydantic.model_validator(mode="after")
    def _names_a_game(self) -> Self:
        if self.id is None:
            example = "game:GuessTheNumber-v0" if self.name == "gem" else "GuessTheNumber-v0"
            raise ValueError(f"{self.name} needs a game: set env.id to one such as {example}")
        return self


class DatasetConfig(HostConfig):
    """The settings of a dataset with a grader."""

    name: Literal["dataset"] = "dataset"
    data: Text | None = _DATA
    id: Text | None = _ID
    grader: Code | None = setting(
        None, "`dataset`: the grader, as `module:function`. Setting it sets `env.name` too."
    )
    question: Text = setting("question", "`dataset`: the field of a row that the agent is shown.")
    group_by: Text | None = setting(
        None,
        "`dataset`: rows with the same value in this field are one task, and share a split. `null` "
        "groups rows that ask the same question.",
    )
    has_wins: bool = setting(
        True, "`dataset`: set it to `false` if answers are only scored, and none counts as right."
    )
    version: Version = _VERSION
    args: PlainMapping = _ARGS

    @pydantic.model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.grader is None:
            raise ValueError("dataset needs a grader: set env.grader to module:function")
        if (self.data is None) == (self.id is None):
            raise ValueError(
                "dataset needs its rows: set either env.data to a file, or env.id to a "
                "Hugging Face dataset"
            )
        if self.data and self.args:
            raise ValueError("args are for the dataset of env.id, and no file: remove them")
        return self


class CustomConfig(HostConfig):
    """The settings of a user's class, which may be a game in JAX or a text environment."""

    name: Literal["custom"] = "custom"
    entry: Text | None = setting(
        None, "`custom`: the class, as `module:Class`. Setting it sets `env.name` too."
    )
    args: PlainMapping = _ARGS

    @pydantic.model_validator(mode="after")
    def _names_a_class(self) -> Self:
        if self.entry is None:
            raise ValueError("custom needs its class: set env.entry to module:Class")
        return self


def _with_default_name(given: Any) -> Any:
    """Fills in MineSweeper's `name` if none is given, because the union is resolved by name."""
    if isinstance(given, dict):
        return {"name": MineSweeperConfig().name} | given
    return given


EnvConfig = Annotated[
    MineSweeperConfig
    | SokobanConfig
    | SignpostConfig
    | ProbeConfig
    | WebShopConfig
    | ALFWorldConfig
    | SuiteConfig
    | DatasetConfig
    | CustomConfig,
    Field(discriminator="name"),
    pydantic.BeforeValidator(_with_default_name),
]
