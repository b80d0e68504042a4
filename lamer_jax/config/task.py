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
        3, "The maximum number of attempts in a trial, up to 64."
    )
    turns: Annotated[int, Field(ge=1, le=1024)] = setting(
        7, "The maximum number of turns in an attempt, up to 1,024."
    )
    schedule: Annotated[str, one_of(*HOOKS["trial.schedule"].built_in)] = setting(
        "until_win",
        "The rule that decides what follows an attempt. `until_win` repeats the task until it is "
        "won. `all_attempts` also repeats the task after a win. `new_tasks` plays each attempt on "
        "a new task. You can also give [your own schedule](between-attempts.md#schedules) as "
        "`module:function`.",
    )
    shared_first_attempt: bool = setting(
        False, "Whether the training trials of a task branch from one shared first attempt."
    )
    memory: Annotated[str, one_of(*HOOKS["trial.memory"].built_in, code="class")] = setting(
        "both",
        "What a prompt shows of earlier attempts. `trajectories` shows the turns of every earlier "
        "attempt, `reflections` shows the agent's remark on each, and `both` shows turns and "
        "remarks. `note` shows only the latest remark, and `none` shows nothing. The agent writes "
        "reflections only if the memory shows them. You can also give [your own memory "
        "rule](between-attempts.md#memory) as `module:Class`.",
    )
    reflections: bool = setting(
        False, "Whether the agent reflects after an attempt under your own memory rule."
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
        "The rules, which open every prompt.",
    )
    review: str | None = setting(None, "The text after the rules in the prompt of a reflection.")
    opening: str | None = setting(None, "The text before the initial observation.")
    earlier_attempt: str | None = setting(None, "The heading of the earlier attempt `{n}`.")
    earlier_start: str | None = setting(
        None,
        "The text before an earlier attempt's initial observation. This text appears only if the "
        "schedule chooses where attempts start, as `new_tasks` does.",
    )
    won: str | None = setting(None, "The text after attempt `{n}`, if it was won.")
    lost: str | None = setting(None, "The text after attempt `{n}`, if it was not won.")
    feedback: str | None = setting(
        None, "The text before the environment's feedback on attempt `{n}`."
    )
    remark: str | None = setting(None, "The text before the remark on attempt `{n}`.")
    remark_end: str | None = setting(None, "The text after a remark.")
    no_remark: str | None = setting(
        None,
        "The text that replaces an empty or invalid remark. This text appears only if the memory "
        "shows no trajectories.",
    )
    attempt_number: str | None = setting(
        None,
        "The text that announces the current attempt `{n}`. This text follows the memory, and "
        "appears only if the memory holds an attempt.",
    )
    restart: str | None = setting(
        None, "The text after `attempt_number` in the first turn on a repeated task."
    )
    this_attempt: str | None = setting(None, "The text before the turns of the current attempt.")
    no_turns: str | None = setting(
        None, "The text that says that the current attempt has no turns yet."
    )
    turn: str | None = setting(None, "The text before the action of turn `{n}`.")
    dead_end: str | None = setting(
        None, "The text after a Sokoban turn that has led to a dead end."
    )
    turn_reward: str | None = setting(
        None, "The text after a turn's action, which can show the turn's reward."
    )
    act: str | None = setting(
        None,
        "The request that ends the prompt of a turn. Your text should ask for "
        "`<action>…</action>`.",
    )
    reflect: str | None = setting(
        None,
        "The request that ends the prompt of a reflection. Your text should ask for "
        "`<remark>…</remark>`.",
    )

    @pydantic.model_validator(mode="after")
    def _numbers_exist(self) -> Self:
        for name, text in self:
            if "{n}" in (text or "") and name not in NUMBERED_WORDINGS:
                raise ValueError(
                    f"{name} contains {{n}}, but this text has no number to fill in. Remove the "
                    "{n}"
                )
        return self


class PromptConfig(Section):
    """The settings of a prompt: its token limits, how much history it shows, and its wording."""

    max_tokens: Limit = setting(
        2048,
        "The token limit for a whole prompt. If you set this limit, a longer prompt loses its "
        "oldest history. The rules, the initial observation, the latest turn and the closing "
        "request must always fit.",
    )
    history_window: Count = setting(
        2,
        "How many of the current attempt's latest observations are shown. The prompt shows all of "
        "the attempt's actions, whatever the window is.",
    )
    memory_window: CountOrZero = setting(
        2,
        "How many of each earlier attempt's last observations are shown. With 0, a trajectory in "
        "the memory shows only the attempt's actions.",
    )
    reflect_window: CountOrZero | None = setting(
        None,
        "How many of an attempt's last observations a reflection's prompt shows. With `null`, the "
        "prompt shows all of the attempt's observations.",
    )
    remark_tokens: Count = setting(
        512, "The token limit for a remark. A remark is cut only between two characters."
    )
    observation_tokens: Limit = setting(
        512, "The token limit for a text environment's initial and newest observation."
    )
    summary_tokens: Limit = setting(
        256, "The token limit for each older observation of a text environment."
    )
    menu_tokens: LimitOrZero = setting(
        512,
        "The token limit for a text environment's list of legal actions. With 0, the prompt does "
        "not show the list.",
    )
    action_tokens: Limit = setting(
        64, "The token limit for each past action in a text environment."
    )
    feedback_tokens: Count = setting(
        256, "The token limit for a text environment's feedback on an attempt."
    )
    system: Text | None = setting(
        None,
        "The system message. With `null`, the model's chat template decides the system message.",
    )
    version: Annotated[int, Field(ge=1, le=2)] = setting(
        2,
        "The version of the built-in wording. Releases up to 0.2.0 used version 1. A stored run "
        "keeps the version that it started with.",
    )
    wording: WordingConfig = WordingConfig()


class ReplyConfig(Section):
    """The settings of a reply: its token limits, its form, and the mask on its tokens."""

    max_tokens: Count = setting(1024, "The token limit for the reply in a turn.")
    reflection_tokens: Count = setting(1024, "The token limit for a reflection.")
    thinking_tokens: CountOrZero = setting(
        1024,
        "The token limit for the thinking block of `model.thinking`. The block is closed after "
        "this many tokens. This allowance is in addition to `reply.max_tokens` in a turn, and to "
        "`reply.reflection_tokens` in a reflection.",
    )
    reasoning: bool = setting(
        True,
        "Whether the prompt asks the model to reason before its opening tag. If this key is "
        "`false` and `reply.mask` is set, the mask also forbids reasoning.",
    )
    mask: Literal["none", "grammar", "legal"] = setting(
        "none",
        "The mask that restricts which tokens the model may sample. `none` allows any reply. "
        "`grammar` allows only well-formed replies, and forces the closing tag before the token "
        "limit. `legal` also requires a legal action: a closed cell in MineSweeper, moves that "
        "are not blocked in Sokoban, or an action that a text environment lists. The mask does "
        "not reveal Sokoban's dead ends.",
    )
    force_tags: bool = setting(
        False,
        "Whether the prompt ends with the reply's opening tag. The model then neither samples the "
        "tag nor trains on it. In a game, each action then has only one spelling, and the reply "
        "ends with the action. This key needs a mask, `reply.reasoning: false` and a pretrained "
        "model.",
    )
    trie_tokens: TrieLimit = setting(
        1024,
        "How many tokens of legal actions the mask holds in a text environment. The limit is for "
        "the actions of one turn. A prefix that several actions share counts once.",
    )

    @pydantic.model_validator(mode="after")
    def _tags_are_forced(self) -> Self:
        if self.force_tags and (self.reasoning or self.mask == "none"):
            raise ValueError(
                "force_tags needs a mask and a reply without reasoning. Set reply.reasoning to "
                "false, and reply.mask to grammar or legal"
            )
        return self

    @property
    def longest(self) -> int:
        """The larger of the token limits for a turn and for a reflection, without thinking."""
        return max(self.max_tokens, self.reflection_tokens)
