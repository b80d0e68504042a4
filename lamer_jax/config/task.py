"""The settings of what the agent meets in any environment: the trial, prompt and reply."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

import pydantic
from pydantic import Field

from lamer_jax.config.hooks import HOOKS, is_users
from lamer_jax.config.section import Count, CountOrZero, Section, Text, one_of, setting

# The token limits that a sample of a text environment can set. `null` asks for that, and stands in
# a config only until its experiment is built.
MEASURED = (
    "prompt.max_tokens",
    "prompt.observation_tokens",
    "prompt.summary_tokens",
    "prompt.menu_tokens",
    "prompt.action_tokens",
    "reply.trie_tokens",
)
# The limits that can cut a text. Those that nobody has set grow instead.
LIMITS = (*MEASURED, "prompt.feedback_tokens", "prompt.remark_tokens")
# The keys whose values a run may choose, as long as nobody has set them.
ADAPTED = (*LIMITS, "credit.invalid_penalty", "env.version", "prompt.version")
# The wordings in which `{n}` stands for the number of an attempt or a turn.
NUMBERED_WORDINGS = (
    "earlier_attempt",
    "won",
    "lost",
    "remark",
    "feedback",
    "attempt_number",
    "turn",
)
# The wordings in which `{reward}` stands for the reward of an attempt or a turn.
REWARD_WORDINGS = ("won", "lost", "turn_reward")

# A limit is null only until it is measured, so the type checker may treat it as a number.
if TYPE_CHECKING:
    Limit = int
    LimitOrZero = int
    TrieLimit = int
else:
    Limit = Count | None
    LimitOrZero = CountOrZero | None
    TrieLimit = Annotated[int, Field(ge=4, le=2**16)] | None


class TrialConfig(Section):
    """The settings of a trial: its attempts, their turns, and what the agent remembers."""

    attempts: Annotated[int, Field(ge=1, le=64)] = setting(
        3, "The most attempts in a trial, at most 64."
    )
    turns: Annotated[int, Field(ge=1, le=1024)] = setting(7, "Turns in an attempt, at most 1,024.")
    schedule: Annotated[str, one_of(*HOOKS["trial.schedule"].built_in)] = setting(
        "until_win",
        "What follows an attempt. `until_win` repeats the task until it is won, `all_attempts` "
        "goes on after a win, and `new_tasks` plays each attempt on a new task. It can also be "
        "[your own](between-attempts.md#schedules) `module:function`.",
    )
    shared_first_attempt: bool = setting(
        False, "In training, the trials of a task branch from one first attempt that they share."
    )
    memory: Annotated[str, one_of(*HOOKS["trial.memory"].built_in, code="class")] = setting(
        "both",
        "What is shown of earlier attempts: `both`, `trajectories`, `reflections`, one running "
        "`note`, `none`, or [your own](between-attempts.md#memory) `module:class`. Reflections are "
        "sampled only if they are shown.",
    )
    reflections: bool = setting(
        False, "With a memory rule of your own: whether the agent reflects after an attempt."
    )

    @property
    def remembers(self) -> bool:
        """Whether a later attempt is shown anything of the earlier ones."""
        return self.memory != "none" and self.attempts > 1

    @property
    def reflects(self) -> bool:
        """Whether the agent writes reflections between its attempts."""
        if is_users("trial.memory", self.memory):
            return self.reflections and self.attempts > 1
        return self.memory in ("both", "reflections", "note") and self.attempts > 1

    @property
    def ends_at_a_win(self) -> bool:
        """Whether it is certain that no attempt follows a win."""
        return self.schedule == "until_win"

    @property
    def branches(self) -> bool:
        """Whether the trials of a training task share their first attempt."""
        return self.shared_first_attempt and self.attempts > 1

    @property
    def max_steps(self) -> int:
        """The most turns and reflections that one trial can have."""
        reflections = self.attempts - 1 if self.reflects else 0
        return self.attempts * self.turns + reflections


class WordingConfig(Section):
    """The texts that replace parts of an environment's own prompt."""

    rules: str | None = setting(
        None,
        "Opens every prompt. In each of these texts `{default}` stands for the environment's own, "
        "which is also what `null` gives.",
    )
    review: str | None = setting(None, "After the rules, in the prompt of a reflection.")
    opening: str | None = setting(None, "Before the initial observation.")
    earlier_attempt: str | None = setting(None, "Before an earlier attempt. `{n}` is its number.")
    earlier_start: str | None = setting(
        None, "Before that attempt's initial observation, if the schedule chooses starts."
    )
    won: str | None = setting(None, "After attempt `{n}`, if it was won. `{reward}` is its reward.")
    lost: str | None = setting(None, "The same, if it was not won.")
    feedback: str | None = setting(None, "Before an environment's feedback on attempt `{n}`.")
    remark: str | None = setting(None, "Before the remark on attempt `{n}`.")
    remark_end: str | None = setting(None, "After a remark.")
    no_remark: str | None = setting(
        None, "In place of an empty or invalid remark, if the memory has no trajectories."
    )
    attempt_number: str | None = setting(
        None, "After the memory, if that holds an attempt. `{n}` is the number of this attempt."
    )
    restart: str | None = setting(None, "After that, at the first turn on a repeated task.")
    this_attempt: str | None = setting(None, "Before this attempt's turns.")
    no_turns: str | None = setting(None, "In their place, while there are none.")
    turn: str | None = setting(None, "Before the action of turn `{n}`.")
    dead_end: str | None = setting(None, "Ends a turn of Sokoban that has led to a dead end.")
    turn_reward: str | None = setting(None, "After a turn's action. `{reward}` is its reward.")
    act: str | None = setting(None, "Ends a turn's prompt. Ask for `<action>…</action>` in it.")
    reflect: str | None = setting(None, "Ends a reflection's prompt. Ask for `<remark>…</remark>`.")

    @pydantic.model_validator(mode="after")
    def _numbers_exist(self) -> Self:
        for name, text in self:
            if "{n}" in (text or "") and name not in NUMBERED_WORDINGS:
                raise ValueError(f"{name} has no number to put for {{n}}: remove that")
        return self


class PromptConfig(Section):
    """The settings of a prompt: its token limits, how much history it shows, and its wording."""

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
    version: Annotated[int, Field(ge=1, le=2)] = setting(
        2,
        "The version of the built-in wording. A stored run keeps its own, which was 1 up to 0.2.0.",
    )
    wording: WordingConfig = WordingConfig()


class ReplyConfig(Section):
    """The settings of a reply: its token limits, its form, and the mask on its tokens."""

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
        """The larger of the token limits for a turn and for a reflection, without thinking."""
        return max(self.max_tokens, self.reflection_tokens)
