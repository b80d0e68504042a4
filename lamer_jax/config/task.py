"""The settings of what the agent meets: environment, trial, prompt and reply."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

import pydantic
from pydantic import Field

from lamer_jax.config.games import GAMES
from lamer_jax.config.section import Code, Count, CountOrZero, Section, Text, setting

# The token limits that a sample of a text environment can set. `null` asks for that, and stands in
# a config only until its experiment is built.
MEASURED = (
    *(f"prompt.{key}_tokens" for key in ("max", "observation", "summary", "menu", "action")),
    "reply.trie_tokens",
)
# The limits that can cut a text. Those that nobody has set grow instead.
LIMITS = (*MEASURED, "prompt.feedback_tokens", "prompt.remark_tokens")
# The keys whose values a run may choose, as long as nobody has set them.
ADAPTED = (*LIMITS, "credit.invalid_penalty", "env.version")
if TYPE_CHECKING:
    Limit = int
    LimitOrZero = int
    TrieLimit = int
else:
    Limit, LimitOrZero = Count | None, CountOrZero | None
    TrieLimit = Annotated[int, Field(ge=4, le=2**16)] | None


def applies(key: str, game: str | None) -> bool:
    """Whether a key of `env` can matter to the game of that `env.name`."""
    row = GAMES.get(game or "")
    return key == "name" or (row is not None and key in (*row.keys, *row.with_levels))


class EnvConfig(Section):
    name: Literal[*GAMES] = setting(  # type: ignore[valid-type]
        "minesweeper",
        "The games `minesweeper` and `sokoban`, the probes `signpost`, `lockers` and `maze`, the "
        "text environments `webshop` and `alfworld`, the suites `gem` and `textarena`, a "
        "`dataset` with a grader, or `custom`: a game or text environment of your own.",
    )
    size: Annotated[int, Field(ge=2, le=32)] = setting(
        6,
        "Rows and columns, Sokoban's outer wall included. Smaller levels of a file are padded to "
        "it.",
    )
    reward: Literal["sparse", "shaped"] = setting(
        "sparse",
        "`sparse`: 10 for a win. `shaped`: also the game's smaller rewards, and for an invalid "
        "reply −1 in MineSweeper, −0.1 in Sokoban; in WebShop, the score of a purchase that does "
        "not win.",
    )
    mines: Count = setting(3, "MineSweeper: 1 to size² − 2.")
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

    data: Text | None = setting(
        None,
        "WebShop's or ALFWorld's files, or a dataset's JSONL, CSV or Parquet file. Looked for like "
        "`env.levels`.",
    )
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
    train_on: Literal["train", "valid_seen"] = setting(
        "train", "ALFWorld: or `valid_seen`, for a copy without the training games."
    )
    id: Text | None = setting(
        None,
        "`gem` and `textarena`: the game, by the package's name for it. `dataset`: in place of "
        "`env.data`, what Hugging Face's `load_dataset` is to load.",
    )
    grader: Code | None = setting(
        None, "`dataset`: the grader, as `module:function`. Setting it sets `env.name` too."
    )
    question: Text = setting("question", "`dataset`: the field of a row that the agent is shown.")
    group_by: Text | None = setting(
        None,
        "`dataset`: rows with the same value in this field are one task, and share a split. `null` "
        "groups rows that ask the same question.",
    )
    version: Annotated[int, Field(ge=1, le=2)] = setting(
        2,
        "Datasets, suites and level files: 1 gives the tasks and splits of lamer-jax 0.2.0. The "
        "runs that it has stored keep those.",
    )
    entry: Text | None = setting(
        None, "`custom`: the class, as `module:Class`. Setting it sets `env.name` too."
    )
    args: Text = setting(
        "{}",
        "`custom` and the suites: the game's keyword arguments, as a mapping of plain values. "
        "`dataset`: those of `load_dataset`. An override may set one, as `env.args.NAME`.",
    )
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

    @pydantic.model_validator(mode="after")
    def _keys_apply(self) -> Self:
        """A setting that would change nothing is a mistake, and must not pass for a result."""
        game, keys = self.name, (row := GAMES[self.name]).keys
        if self.levels and row.with_levels:
            game, keys = "the levels of a file", row.with_levels
        for key, field in type(self).model_fields.items():
            if key not in ("name", *keys) and getattr(self, key) != field.default:
                raise ValueError(f"{key} has no effect on {game}: remove it, or use another preset")
        if self.name == "custom" and self.entry is None:
            raise ValueError("custom needs its class: set env.entry to module:Class")
        if self.name == "dataset":
            if self.grader is None:
                raise ValueError("dataset needs a grader: set env.grader to module:function")
            if (self.data is None) == (self.id is None):
                raise ValueError(
                    "dataset needs its rows: set either env.data to a file, or env.id to a "
                    "Hugging Face dataset"
                )
            if self.data and self.args != "{}":
                raise ValueError("args are for the dataset of env.id, and no file: remove them")
        elif "id" in keys and self.id is None:
            example = "game:" * (self.name == "gem") + "GuessTheNumber-v0"
            raise ValueError(f"{self.name} needs a game: set env.id to one such as {example}")
        if self.name == "webshop" and self.nouns is None:
            raise ValueError("webshop needs a noun tagger: set env.nouns to spacy or rule")
        if self.data and self.products:
            raise ValueError("products makes up a catalogue: set it to null to use env.data")
        return self


class TrialConfig(Section):
    attempts: Annotated[int, Field(ge=1, le=64)] = setting(
        3, "At most 64. A trial ends at its first win."
    )
    turns: Annotated[int, Field(ge=1, le=1024)] = setting(7, "Turns in an attempt, at most 1,024.")
    memory: Literal["both", "trajectories", "reflections", "none"] = setting(
        "both",
        "What is shown of earlier attempts: `both`, `trajectories`, `reflections` or `none`. "
        "Reflections are sampled only if they are shown.",
    )

    @property
    def reflects(self) -> bool:
        return self.memory in ("both", "reflections") and self.attempts > 1

    @property
    def max_steps(self) -> int:
        """The most turns and reflections that one trial can have."""
        return self.attempts * self.turns + self.reflects * (self.attempts - 1)


class WordingConfig(Section):
    rules: str | None = setting(
        None,
        "Opens every prompt, before the initial observation. In each of these texts `{default}` "
        "stands for the environment's own, which is also what `null` gives.",
    )
    earlier_attempt: str | None = setting(None, "Before an earlier attempt. `{n}` is its number.")
    remark: str | None = setting(None, "Before the remark on attempt `{n}`.")
    remark_end: str | None = setting(None, "After a remark.")
    feedback: str | None = setting(None, "Before an environment's feedback on attempt `{n}`.")
    this_attempt: str | None = setting(None, "Before this attempt's turns.")
    no_turns: str | None = setting(None, "In their place, while there are none.")
    turn: str | None = setting(None, "Before the action of turn `{n}`.")
    act: str | None = setting(None, "Ends a turn's prompt. Ask for `<action>…</action>` in it.")
    reflect: str | None = setting(None, "Ends a reflection's prompt. Ask for `<remark>…</remark>`.")

    @pydantic.model_validator(mode="after")
    def _numbers_exist(self) -> Self:
        for name, text in self:
            if "{n}" in (text or "") and name not in (
                "earlier_attempt",
                "remark",
                "feedback",
                "turn",
            ):
                raise ValueError(f"{name} has no number to put for {{n}}: remove that")
        return self


class PromptConfig(Section):
    max_tokens: Limit = setting(
        2048,
        "If you set it, a longer prompt loses its oldest history. The rules, the opening, the "
        "latest turn and the request must always fit. Any limit of this section that nobody has "
        "set [grows](text-environments.md#token-limits) instead of cutting.",
    )
    history_window: Count = setting(
        2, "How many of this attempt's latest observations are shown. Every action is."
    )
    memory_window: CountOrZero = setting(2, "The same for each earlier attempt; may be 0.")
    reflect_window: CountOrZero | None = setting(
        None, "The same for the attempt being reflected on; `null` shows all."
    )
    remark_tokens: Count = setting(512, "For a remark. A cut falls between two characters.")
    observation_tokens: Limit = setting(
        512, "Text environments: the limit for the opening and for the newest observation."
    )
    summary_tokens: Limit = setting(256, "For each older one.")
    menu_tokens: LimitOrZero = setting(512, "For the list of legal actions; 0 shows none.")
    action_tokens: Limit = setting(64, "For each action in the history.")
    feedback_tokens: Count = setting(256, "For the feedback on each attempt, if there is any.")
    system: Text | None = setting(
        None, "A system message; `null` leaves that to the model's chat template."
    )
    wording: WordingConfig = WordingConfig()


class ReplyConfig(Section):
    max_tokens: Count = setting(1024, "The limit for a turn.")
    reflection_tokens: Count = setting(1024, "The limit for a reflection.")
    thinking_tokens: CountOrZero = setting(
        1024,
        "With `model.thinking`: after so many tokens the block is closed. They are added to both "
        "limits.",
    )
    reasoning: bool = setting(
        True, "Ask for reasoning before the tag. If `false`, a mask forbids it too."
    )
    mask: Literal["none", "grammar", "legal"] = setting(
        "none",
        "`grammar` allows only well-formed replies and forces the closing tag in time. `legal` "
        "also allows only closed cells, turns in which no move is blocked, or a text "
        "environment's legal actions; it does not reveal dead ends.",
    )
    force_tags: bool = setting(
        False,
        "End each prompt with the reply's opening tag, so that it is neither decoded nor trained. "
        "A game's action then has one spelling, and ends its turn. It needs a mask, no reasoning "
        "and a pretrained model.",
    )
    trie_tokens: TrieLimit = setting(
        1024,
        "Text environments: room for one turn's legal actions in the mask. A common prefix counts "
        "once.",
    )

    @pydantic.model_validator(mode="after")
    def _tags_are_forced(self) -> Self:
        if self.force_tags and (self.reasoning or self.mask == "none"):
            raise ValueError("force_tags needs reasoning false, and a mask: grammar or legal")
        return self

    @property
    def longest(self) -> int:
        return max(self.max_tokens, self.reflection_tokens)
