"""Chooses the token limits that nobody has set: from a sample, and again when a text is longer."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from envs_jax.host import ANY_TEXT, Observation
from lamer_jax.algorithm.environments import Member
from lamer_jax.algorithm.models import ModelSource
from lamer_jax.config import Config, mix
from lamer_jax.config.keys import KEYS
from lamer_jax.config.overrides import flatten, unmeasured, with_overrides
from lamer_jax.errors import Halt
from lamer_jax.tasks.host import HostEnvironment
from lamer_jax.text import host_dialogue
from lamer_jax.text.grammar import ACTION_TAG, REMARK_TAG
from lamer_jax.text.pages import encodable, texts
from lamer_jax.text.prompt import Prompter
from lamer_jax.text.trie import MOST_EDGES

_MARGIN = 1.5  # over the longest text that has been seen
_MULTIPLE = 16  # Limits are rounded up to this.
_NO_LIMIT = 2**24
_PROMPT_TOKENS = 4096  # The room that a history gets at first, unless a page is nearly as long.
_PENALTY_FOR_A_WIN_OF_1 = 0.05  # as the paper's 0.5 is to its wins of 10


class Outgrown(Halt):
    """Raised if a text is longer than a limit that nobody has set. What was played is void."""

    def __init__(self, message: str, settings: dict[str, dict[str, int]]) -> None:
        super().__init__(message)
        self.settings = settings  # the larger limits, for `with_chosen`


def measure(member: Member, source: ModelSource) -> dict[str, Any]:
    """Returns the first values of the keys that are left to the run.

    A game in JAX, and a model without its tokenizer, get the default limits.
    """
    config, environment = member.config, member.game
    open_keys = unmeasured(config)
    limits = {key: KEYS[key].default for key in open_keys}
    if limits and source.can_measure and isinstance(environment, HostEnvironment):
        needed = _needed(environment, source) if limits.keys() - {"prompt.max_tokens"} else {}
        limits = {key: needed.get(key, _NO_LIMIT) for key in open_keys}
        if "prompt.max_tokens" in limits:
            measured = with_overrides(config, limits)
            limits["prompt.max_tokens"] = _prompt_tokens(measured, member, source)
    return limits | _penalty(member)


def outgrown(member: Member, source: ModelSource, needed: dict[str, int]) -> Halt:
    """Returns the error for texts that need more tokens than their limits, `needed` by key.

    It is an `Outgrown` with larger limits, or a plain `Halt` if the model has no room for the
    prompt.
    """
    config = member.config
    current = flatten(config)
    limits = {key: max(_room([tokens]), 2 * current[key]) for key, tokens in needed.items()}
    if "reply.trie_tokens" in limits:
        limits["reply.trie_tokens"] = min(limits["reply.trie_tokens"], MOST_EDGES)
    longest_prompt = _longest_prompt(config, source)
    if needed.get("prompt.max_tokens", 0) > longest_prompt:
        return Halt(
            f"A prompt needs {needed['prompt.max_tokens']} tokens, and the model has room for "
            f"{longest_prompt}. Shorten the history or the replies, or set prompt.max_tokens to "
            f"{longest_prompt} to let the oldest history be dropped."
        )
    if config.is_unset("prompt.max_tokens"):
        prompt = min(limits.get("prompt.max_tokens", current["prompt.max_tokens"]), longest_prompt)
        if isinstance(member.game, HostEnvironment):
            larger = with_overrides(config, limits | {"prompt.max_tokens": _NO_LIMIT})
            prompt = max(prompt, _prompt_tokens(larger, member, source))
        limits["prompt.max_tokens"] = prompt
    wanted = " and ".join(f"{key} to {tokens}" for key, tokens in limits.items())
    message = (
        f"A text is longer than {min(needed)}, a limit that the run chose because the config does "
        f"not set it. Set {wanted}."
    )
    return Outgrown(message, {member.name: limits})


def notes(member: Member, limits: dict[str, Any]) -> list[str]:
    """Returns notes for the user on a text environment's measured `limits` and its sample."""
    if not (limits and isinstance(member.game, HostEnvironment)):
        return []
    measured = ", ".join(f"{key} {value}" for key, value in limits.items())
    messages = [f"Settings chosen from a sample of the environment: {measured}."]
    # The sample is a cached property, and is not drawn only for this note.
    attempts = member.game.sample.attempts if "sample" in vars(member.game) else []
    cut = sum(not attempt.seen[-1].done for attempt in attempts)
    if cut and member.game.has_wins:
        messages.append(
            f"trial.turns ({member.config.trial.turns}) cut {cut} of {len(attempts)} random "
            "attempts short. Raise trial.turns if a win can take more turns."
        )
    config = member.config
    win = member.game.largest_win()
    penalty = limits.get("credit.invalid_penalty", config.credit.invalid_penalty)
    if win is not None and config.reply.mask == "none" and 0 < win < 4 * penalty:
        messages.append(
            f"A win pays {win:g}, and an invalid reply costs {penalty:g}. For the same ratio as in "
            f"the paper, set credit.invalid_penalty to {win * _PENALTY_FOR_A_WIN_OF_1:g}."
        )
    return [mix.about(member.name, note) for note in messages]


def _penalty(member: Member) -> dict[str, float]:
    """Returns `credit.invalid_penalty` in proportion to a win, or nothing if the default stays.

    A user's own environment is taken to pay 1 for a win, unless its sample shows otherwise.
    """
    config = member.config
    key = "credit.invalid_penalty"
    is_open = config.is_unset(key) and config.credit.invalid_penalty == _PENALTY_FOR_A_WIN_OF_1
    if not (is_open and member.trains and config.env.name == "custom"):
        return {}
    win = member.game.largest_win() or 1
    if win > 0 and win != 1:
        return {key: float(f"{win * _PENALTY_FOR_A_WIN_OF_1:.2g}")}
    return {}


def _room(counts: Iterable[int]) -> int:
    """Returns a limit with a margin over the largest of some token counts."""
    return _MULTIPLE * math.ceil(_MARGIN * max(counts, default=0) / _MULTIPLE)


def _longest_prompt(config: Config, source: ModelSource) -> int:
    """Returns what the model's context leaves beside the longest reply."""
    thinking = config.reply.thinking_tokens + 1 if config.model.thinking else 0
    return (source.arch.max_positions or _NO_LIMIT) - config.reply.longest - thinking


def _needed(environment: HostEnvironment, source: ModelSource) -> dict[str, int]:
    """Returns the token limits that the texts in an environment's sample need, by key."""
    vocabulary = source.vocabulary
    symbolic = environment.text.symbolic

    def count_tokens(text: str) -> int:
        try:
            return len(vocabulary.encode(encodable(text)))
        except ValueError:  # It has no symbols, which fails a trial if that is ever shown.
            return 0

    def room_for(strings: Iterable[str]) -> int:
        # No text has more tokens than bytes, so the short ones need not be counted.
        by_size = sorted(((len(encodable(text).encode()), text) for text in strings), reverse=True)
        most = 0
        for size, text in by_size:
            if size <= most:
                break
            most = max(most, count_tokens(text))
        return _room([most])

    def trie_tokens(actions: Sequence[str]) -> int:
        bodies = [action.replace(ANY_TEXT, "") for action in actions]
        return sum(count_tokens(f"<{ACTION_TAG}>{body}</{ACTION_TAG}>") for body in bodies)

    seen: list[Observation] = []
    shown = []
    for _, actions, observations in [*environment.sample.attempts, *environment.sample.openings()]:
        seen += observations
        for observation, previous_action in zip(observations, ["", *actions], strict=True):
            shown.append(texts(observation, previous_action, vocabulary, symbolic))
    for opening in environment.known_openings():
        seen.append(opening)
        shown.append(texts(opening, "", vocabulary, symbolic))
    pages, summaries, menus, echoes, _ = (set(field) for field in zip(*shown, strict=True))
    page = max(room_for(pages), _MULTIPLE)
    action_lists = {tuple(observation.actions) for observation in seen if not observation.done}
    # No sample shows how long the model's own words will be.
    has_free_text = any(not legal or ANY_TEXT in "".join(legal) for legal in action_lists)
    has_summaries = any(observation.summary is not None for observation in seen)
    return {
        "prompt.observation_tokens": page,
        "prompt.summary_tokens": max(room_for(summaries), _MULTIPLE) if has_summaries else page,
        "prompt.menu_tokens": 0 if symbolic else room_for(menus),
        "prompt.action_tokens": max(room_for(echoes), 64 if has_free_text else _MULTIPLE),
        "reply.trie_tokens": min(max(_room(map(trie_tokens, action_lists)), _MULTIPLE), MOST_EDGES),
    }


def _prompt_tokens(config: Config, member: Member, source: ModelSource) -> int:
    """Returns a value for `prompt.max_tokens` that has room for the history.

    It is capped by the longest history, by the room that a history gets at first, and by the
    model's context, but is never less than a prompt without history needs.
    """
    vocabulary = source.vocabulary.with_system(config.prompt.system)
    tags = (f"<{ACTION_TAG}>", f"<{REMARK_TAG}>") if config.reply.force_tags else ("", "")
    text = member.game.text
    sizes = host_dialogue.sizes(config.prompt, text)
    prompter = Prompter(
        text.wording, vocabulary, member.game.trial_rules, config.prompt, sizes, tags
    )
    wanted = min(prompter.capacity, max(_PROMPT_TOKENS, 2 * prompter.least))
    return max(min(wanted, _longest_prompt(config, source)), prompter.least)
