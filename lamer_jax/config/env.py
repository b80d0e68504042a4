"""The settings of an environment. Each kind has a class, and `EnvConfig` is their union."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from lamer_jax.config.mapping import PlainMapping
from lamer_jax.config.section import Code, Count, Section, Text, setting

# The keys that several kinds have.
_NAME = (
    "The environment to play. The built-in games are `minesweeper` and `sokoban`. The probes "
    "`signpost`, `lockers` and `maze` are small games that test exploration. The built-in text "
    "environments are `webshop` and `alfworld`, and the text games of `gem` and "
    "`textarena`. Use `dataset` for questions with a grader, and `custom` for your own class."
)
_SIZE = setting(
    6,
    "The number of rows and columns of the board. In Sokoban, the size includes the outer wall, "
    "and smaller levels from a file are padded to this size.",
)
_REWARD = setting(
    "sparse",
    "Whether rewards are `sparse` or `shaped`. Sparse rewards pay 10 for a win and nothing else. "
    "Shaped rewards add the game's smaller rewards, and an invalid reply then earns −1 in "
    "MineSweeper and −0.1 in Sokoban. In WebShop, they pay the score of a purchase that does not "
    "win.",
)
_DATA = setting(
    None,
    "The path to the data of WebShop, ALFWorld or a dataset. A dataset is a JSONL, CSV, TSV or "
    "Parquet file.",
)
_ID = setting(
    None,
    "The name of a GEM or TextArena game, or of a Hugging Face dataset. Give a game the name that "
    "its package uses, such as `game:GuessTheNumber-v0`. The name of a dataset is passed to "
    "`load_dataset`, and takes the place of `env.data`.",
)
_VERSION = setting(
    2,
    "The version of the tasks and splits of a dataset, GEM, TextArena or a level file. Version 1 "
    "is that of lamer-jax 0.2.0. Runs that were stored by that release keep version 1.",
)
_ARGS = setting(
    PlainMapping(),
    "Keyword arguments for your own class, a GEM or TextArena game, or `load_dataset`. The "
    "arguments are a mapping of plain values. A flag can set a single argument, as in "
    "`--config.env.args.doors=7`.",
)

Size = Annotated[int, Field(ge=2, le=32)]
Reward = Literal["sparse", "shaped"]
Version = Annotated[int, Field(ge=1, le=2)]


class MineSweeperConfig(Section):
    """The settings of MineSweeper."""

    name: Literal["minesweeper"] = setting("minesweeper", _NAME)
    size: Size = _SIZE
    reward: Reward = _REWARD
    mines: Count = setting(3, "The number of mines in MineSweeper, from 1 to size² − 2.")


class SokobanConfig(Section):
    """The settings of Sokoban, on generated levels or on the levels of a file."""

    name: Literal["sokoban"] = "sokoban"
    size: Size = _SIZE
    reward: Reward = _REWARD
    boxes: Count = setting(2, "The number of boxes in a generated Sokoban level.")
    min_solution: Count = setting(5, "The fewest moves that a generated Sokoban level may need.")
    max_solution: Count = setting(21, "The most moves that a generated Sokoban level may need.")
    max_moves: Count = setting(30, "The maximum number of moves in a Sokoban attempt.")
    moves_per_turn: Annotated[int, Field(ge=1, le=3)] = setting(
        3, "The number of moves in a Sokoban turn, from 1 to 3."
    )
    levels: Text | None = setting(
        None,
        "A file of Sokoban levels to play instead of generated levels.",
    )
    version: Version = _VERSION

    @pydantic.model_validator(mode="after")
    def _a_file_has_no_generator(self) -> Self:
        for key in ("boxes", "min_solution", "max_solution"):
            if self.levels and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(
                    f"{key} has no effect on the levels of a file (env.levels). Remove env.{key}, "
                    "or use a preset that does not set it"
                )
        return self


class SignpostConfig(Section):
    """The settings of the probe Signpost."""

    name: Literal["signpost"] = "signpost"
    doors: Annotated[int, Field(ge=2, le=10)] = setting(
        6, "The number of doors in Signpost, from 2 to 10."
    )
    sign_doors: Count = setting(
        1,
        "How many doors the sign names in Signpost. One of the named doors has the prize. The "
        "number must divide `env.doors`.",
    )


class ProbeConfig(Section):
    """The settings of the other probes, which consist of a name alone."""

    name: Literal["lockers", "maze"]


class HostConfig(Section):
    """The settings that all environments in plain Python have."""

    name: str
    workers: Annotated[int, Field(ge=0, le=1024)] = setting(
        0,
        "How many worker processes run a text environment. Each training process starts this many "
        "[workers](text-environments.md#workers-and-failures). With 0, the training process runs "
        "the environment itself.",
        adjustable=True,
    )
    timeout: Annotated[float, Field(gt=0, le=86_400)] = setting(
        60.0,
        "How many seconds a text environment may take for one observation. The time includes any "
        "construction, reset and replay that the observation needs.",
        adjustable=True,
    )
    max_failures: Count = setting(
        8, "How many failed trials in one batch stop the run.", adjustable=True
    )


class WebShopConfig(HostConfig):
    """The settings of WebShop."""

    name: Literal["webshop"] = "webshop"
    data: Text | None = _DATA
    reward: Reward = _REWARD
    goals: Literal["synthetic", "human"] = setting(
        "synthetic", "Whether WebShop uses its `synthetic` or its `human` goals."
    )
    nouns: Literal["spacy", "rule"] | None = setting(
        None,
        "How WebShop's reward finds the nouns in a product's title. WebShop requires this key. "
        "Set it to `spacy` to compare with published scores, or to `rule`, which needs no further "
        "package.",
    )
    split_by: Literal["goal", "product"] = setting(
        "goal", "Whether WebShop holds out tasks by `goal` or by `product`."
    )
    products: Annotated[int, Field(ge=1, le=2**21)] | None = setting(
        None, "The size of a synthetic WebShop catalogue to use instead of `env.data`."
    )

    @pydantic.model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.nouns is None:
            raise ValueError(
                "webshop needs a way to find the nouns in a title, so set env.nouns to spacy or "
                "rule"
            )
        if self.data and self.products:
            raise ValueError(
                "products asks for a synthetic catalogue, but env.data is also set. Set "
                "env.products to null to use env.data"
            )
        return self


class ALFWorldConfig(HostConfig):
    """The settings of ALFWorld."""

    name: Literal["alfworld"] = "alfworld"
    data: Text | None = _DATA
    train_on: Literal["train", "valid_seen"] = setting(
        "train",
        "The folder of ALFWorld games to train on. Use `valid_seen` instead of `train` if your "
        "copy of the data lacks the training games.",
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
            raise ValueError(
                f"{self.name} needs a game. Set env.id to the name of one, such as {example}"
            )
        return self


class DatasetConfig(HostConfig):
    """The settings of a dataset with a grader."""

    name: Literal["dataset"] = "dataset"
    data: Text | None = _DATA
    id: Text | None = _ID
    grader: Code | None = setting(
        None,
        "The function that grades a dataset's answers, as `module:function`. Setting this key "
        "also sets `env.name` to `dataset`.",
    )
    question: Text = setting("question", "The field of a dataset's row that the agent is shown.")
    group_by: Text | None = setting(
        None,
        "The field that decides which rows of a dataset are the same task. Rows with the same "
        "value in this field are always in the same split. With `null`, rows that ask the same "
        "question are one task.",
    )
    has_wins: bool = setting(
        True,
        "Whether an answer to a dataset's question can count as right. Set this key to `false` if "
        "answers only get a score.",
    )
    version: Version = _VERSION
    args: PlainMapping = _ARGS

    @pydantic.model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.grader is None:
            raise ValueError(
                "a dataset needs a grader. Set env.grader to your function, written as "
                "module:function"
            )
        if (self.data is None) == (self.id is None):
            raise ValueError(
                "a dataset needs exactly one source of rows. Set either env.data to a file, or "
                "env.id to a Hugging Face dataset"
            )
        if self.data and self.args:
            raise ValueError(
                "args are for the dataset of env.id, and do not apply to the file in env.data. "
                "Remove env.args"
            )
        return self


class CustomConfig(HostConfig):
    """The settings of a user's class, which may be a game in JAX or a text environment."""

    name: Literal["custom"] = "custom"
    entry: Text | None = setting(
        None,
        "The class of your own environment, as `module:Class`. Setting this key also sets "
        "`env.name` to `custom`.",
    )
    args: PlainMapping = _ARGS

    @pydantic.model_validator(mode="after")
    def _names_a_class(self) -> Self:
        if self.entry is None:
            raise ValueError(
                "a custom environment needs its class. Set env.entry to your class, written as "
                "module:Class"
            )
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
