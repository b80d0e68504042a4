"""Chooses the token limits that nobody has set: from a sample, and again when a text is longer."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from envs_jax.host import ANY_TEXT, Observation
from lamer_jax.config import Config
from lamer_jax.config.files import flatten, unmeasured, with_chosen, with_overrides
from lamer_jax.config.keys import KEYS
from lamer_jax.distributed import hosts
from lamer_jax.errors import Halt
from lamer_jax.experiment.environments import Member
from lamer_jax.experiment.models import ModelSource
from lamer_jax.tasks.host import HostEnvironment
from lamer_jax.text import host_dialogue
from lamer_jax.text.grammar import ACTION_TAG, REMARK_TAG
from lamer_jax.text.pages import encodable, texts
from lamer_jax.text.prompt import Prompter
from lamer_jax.text.trie import MOST_EDGES

T = TypeVar("T")

_MARGIN, _MULTIPLE = 1.5, 16  # over the longest text that has been seen
_PROMPT_TOKENS = 4096  # The room that a history gets at first, unless a page is nearly as long.
_PENALTY_FOR_A_WIN_OF_1 = 0.05  # as the paper's 0.5 is to its wins of 10


class Outgrown(Halt):
    """A text is longer than a limit that nobody has set. What was played with it is void."""

    def __init__(self, message: str, settings: dict[str, dict[str, int]]) -> None:
        super().__init__(message)
        self.settings = settings  # the larger limits, for `with_chosen`

    def grown(self, config: Config) -> Config:
        """Returns the config to go on with, and says so."""
        for name, limits in self.settings.items():
            sizes = ", ".join(f"{key} {tokens}" for key, tokens in limits.items())
            hosts.say(f"A text{f' of {name}' if name else ''} did not fit. Going on with {sizes}.")
        return with_chosen(config, self.settings)


def growing(config: Config, call: Callable[[Config], T]) -> T:
    """Returns `call(config)`, which is begun again with larger limits whenever it outgrows them."""
    while True:
        try:
            return call(config)
        except Outgrown as error:
            config = error.grown(config)


def measure(member: Member, source: ModelSource) -> dict[str, Any]:
    """Returns the first values of the keys that are left to the run.

    A game in JAX, and a model without its tokenizer, get the default limits.
    """
    config, environment, open_keys = member.config, member.environment, unmeasured(member.config)
    limits = {key: KEYS[key].default for key in open_keys}
    has_words = config.model.from_scratch or source.files
    if limits and has_words and isinstance(environment, HostEnvironment):
        needed = _needed(environment, source) if limits.keys() - {"prompt.max_tokens"} else {}
        limits = {key: needed.get(key, 2**24) for key in open_keys}
        if "prompt.max_tokens" in limits:
            measured = with_overrides(config, limits)
            limits["prompt.max_tokens"] = _prompt_tokens(measured, member, source)
    return limits | _penalty(member)


def outgrown(member: Member, source: ModelSource, needed: dict[str, int]) -> Halt:
    """Returns the error for texts that need that many tokens under each limit."""
    config, now = member.config, flatten(member.config)
    limits = {key: max(_room([tokens]), 2 * now[key]) for key, tokens in needed.items()}
    if "reply.trie_tokens" in limits:
        limits["reply.trie_tokens"] = min(limits["reply.trie_tokens"], MOST_EDGES)
    most = _longest_prompt(config, source)
    if needed.get("prompt.max_tokens", 0) > most:
        return Halt(
            f"A prompt needs {needed['prompt.max_tokens']} tokens, and the model has room for "
            f"{most}. Shorten the history or the replies, or set prompt.max_tokens to {most} to "
            "let the oldest history be dropped."
        )
    if config.is_unset("prompt.max_tokens"):
        prompt = min(limits.get("prompt.max_tokens", now["prompt.max_tokens"]), most)
        if isinstance(member.environment, HostEnvironment):
            larger = with_overrides(config, limits | {"prompt.max_tokens": 2**24})
            prompt = max(prompt, _prompt_tokens(larger, member, source))
        limits["prompt.max_tokens"] = prompt
    wanted = " and ".join(f"{key} to {tokens}" for key, tokens in limits.items())
    message = f"A text is longer than {min(needed)}, which nobody has set. Set {wanted}."
    return Outgrown(message, {member.name: limits})


def notes(member: Member, limits: dict[str, Any]) -> list[str]:
    if not (limits and isinstance(member.environment, HostEnvironment)):
        return []
    found = [f"From a sample: {', '.join(f'{k} {n}' for k, n in limits.items())}."]
    attempts = member.environment.sample.attempts if "sample" in vars(member.environment) else []
    if cut := sum(not attempt.seen[-1].done for attempt in attempts):
        found.append(
            f"trial.turns ({member.config.trial.turns}) cut {cut} of {len(attempts)} random "
            "attempts short. Raise it if a win can take more."
        )
    win, config = member.environment.largest_win(), member.config
    penalty = limits.get("credit.invalid_penalty", config.credit.invalid_penalty)
    if win is not None and config.reply.mask == "none" and 0 < win < 4 * penalty:
        found.append(
            f"A win pays {win:g}, and an invalid reply costs {penalty:g}. For the paper's "
            f"proportion, set credit.invalid_penalty to {win * _PENALTY_FOR_A_WIN_OF_1:g}."
        )
    return [f"{member.name}: {note}".removeprefix(": ") for note in found]


def _penalty(member: Member) -> dict[str, float]:
    """A user's own environment is taken to pay 1 for a win, unless its sample shows otherwise."""
    config, key = member.config, "credit.invalid_penalty"
    is_open = config.is_unset(key) and config.credit.invalid_penalty == _PENALTY_FOR_A_WIN_OF_1
    if not (is_open and member.trains and config.env.name == "custom"):
        return {}
    win = member.environment.largest_win() or 1
    return {key: float(f"{win * _PENALTY_FOR_A_WIN_OF_1:.2g}")} if win > 0 and win != 1 else {}


def _room(counts: Iterable[int]) -> int:
    return _MULTIPLE * math.ceil(_MARGIN * max(counts, default=0) / _MULTIPLE)


def _longest_prompt(config: Config, source: ModelSource) -> int:
    """Returns what the model's context leaves beside the longest reply."""
    thinking = config.reply.thinking_tokens + 1 if config.model.thinking else 0
    return (source.arch.max_positions or 2**24) - config.reply.longest - thinking


def _needed(environment: HostEnvironment, source: ModelSource) -> dict[str, int]:
    words, symbolic = source.vocabulary, environment.style.symbolic

    def count(text: str) -> int:
        try:
            return len(words.encode(encodable(text)))
        except ValueError:  # It has no symbols, which fails a trial if that is ever shown.
            return 0

    def room(texts: Iterable[str]) -> int:
        """No text has more tokens than bytes, so the short ones need not be counted."""
        most = 0
        for size, text in sorted(((len(encodable(t).encode()), t) for t in texts), reverse=True):
            if size <= most:
                break
            most = max(most, count(text))
        return _room([most])

    def mask(actions: Sequence[str]) -> int:
        return sum(
            count(f"<{ACTION_TAG}>{a.replace(ANY_TEXT, '')}</{ACTION_TAG}>") for a in actions
        )

    seen, shown = list[Observation](), []
    for _, actions, observations in [*environment.sample.attempts, *environment.sample.openings()]:
        seen += observations
        shown += [
            texts(*each, words, symbolic) for each in zip(observations, ["", *actions], strict=True)
        ]
    for opening in environment.known_openings():
        seen.append(opening)
        shown.append(texts(opening, "", words, symbolic))
    pages, summaries, menus, echoes, _ = ({*field} for field in zip(*shown, strict=True))
    page, listed = (
        max(room(pages), _MULTIPLE),
        {tuple(x.actions) for x in seen if not x.done},
    )
    # No sample shows how long the model's own words will be.
    free = any(not each or ANY_TEXT in "".join(each) for each in listed)
    own_summaries = any(each.summary is not None for each in seen)
    return {
        "prompt.observation_tokens": page,
        "prompt.summary_tokens": max(room(summaries), _MULTIPLE) if own_summaries else page,
        "prompt.menu_tokens": 0 if symbolic else room(menus),
        "prompt.action_tokens": max(room(echoes), 64 if free else _MULTIPLE),
        "reply.trie_tokens": min(max(_room(map(mask, listed)), _MULTIPLE), MOST_EDGES),
    }


def _prompt_tokens(config: Config, member: Member, source: ModelSource) -> int:
    """Room for the longest history, as far as the model has that."""
    words, reply = source.vocabulary.with_system(config.prompt.system), config.reply
    tags = (f"<{ACTION_TAG}>", f"<{REMARK_TAG}>") if reply.force_tags else ("", "")
    text = member.environment.text
    sizes, wording = host_dialogue.sizes(config.prompt, text), text.wording
    prompter = Prompter(wording, words, config.trial, config.prompt, sizes, tags)
    left = _longest_prompt(config, source)
    return max(
        min(prompter.capacity, max(_PROMPT_TOKENS, 2 * prompter.least), left), prompter.least
    )
