"""Sets the token limits that a config leaves open, from a sample of its text environment."""

import math
from collections.abc import Iterable, Sequence

from envs_jax.host import ANY_TEXT, Observation
from lamer_jax.config import Config
from lamer_jax.config.files import unmeasured, with_overrides
from lamer_jax.config.keys import KEYS
from lamer_jax.experiment.environments import Member
from lamer_jax.experiment.models import ModelSource
from lamer_jax.tasks.host import HostEnvironment
from lamer_jax.text import host_dialogue
from lamer_jax.text.grammar import ACTION_TAG, REMARK_TAG
from lamer_jax.text.pages import encodable, texts
from lamer_jax.text.prompt import Prompter

_MARGIN, _MULTIPLE = 1.5, 16  # over the longest of the sample
_PROMPT_TOKENS = (
    4096  # A history loses its oldest items past this, unless a page is nearly as long.
)


def measure(member: Member, source: ModelSource) -> dict[str, int]:
    """A game in JAX, and a model without its tokenizer, get the defaults."""
    config, environment, open_keys = member.config, member.environment, unmeasured(member.config)
    limits = {key: KEYS[key].default for key in open_keys}
    has_words = config.model.from_scratch or source.files
    if not (limits and has_words and isinstance(environment, HostEnvironment)):
        return limits
    needed = _needed(environment, source) if limits.keys() - {"prompt.max_tokens"} else {}
    limits = {key: needed.get(key, 2**24) for key in open_keys}
    if "prompt.max_tokens" in limits:
        limits["prompt.max_tokens"] = _prompt_tokens(with_overrides(config, limits), member, source)
    return limits


def notes(member: Member, limits: dict[str, int]) -> list[str]:
    if not (limits and isinstance(member.environment, HostEnvironment)):
        return []
    found = [f"Limits, from a sample: {', '.join(f'{k} {n}' for k, n in limits.items())}."]
    attempts = member.environment.sample.attempts if "sample" in vars(member.environment) else []
    if cut := sum(not attempt.seen[-1].done for attempt in attempts):
        found.append(
            f"trial.turns ({member.config.trial.turns}) cut {cut} of {len(attempts)} random "
            "attempts short. Raise it if a win can take more."
        )
    win, config = member.environment.largest_win(), member.config
    if (
        win is not None
        and config.reply.mask == "none"
        and 0 < win < 4 * config.credit.invalid_penalty
    ):
        found.append(
            f"A win pays {win:g}, and an invalid reply costs {config.credit.invalid_penalty:g}. "
            f"For the paper's proportion, set credit.invalid_penalty to {win / 20:g}."
        )
    return [f"{member.name}: {note}".removeprefix(": ") for note in found]


def _needed(environment: HostEnvironment, source: ModelSource) -> dict[str, int]:
    words, symbolic = source.vocabulary, environment.style.symbolic

    def count(text: str) -> int:
        try:
            return len(words.encode(encodable(text)))
        except ValueError:  # It has no symbols, which fails a trial if that is ever shown.
            return 0

    def room(counts: Iterable[int]) -> int:
        return _MULTIPLE * math.ceil(_MARGIN * max(counts, default=0) / _MULTIPLE)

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
    pages, summaries, menus, echoes, _ = ({*field} for field in zip(*shown, strict=True))
    page, listed = (
        max(room(map(count, pages)), _MULTIPLE),
        {tuple(x.actions) for x in seen if not x.done},
    )
    # No sample shows how long the model's own words will be.
    free = any(not each or ANY_TEXT in "".join(each) for each in listed)
    own_summaries = any(each.summary is not None for each in seen)
    return {
        "prompt.observation_tokens": page,
        "prompt.summary_tokens": max(room(map(count, summaries)), _MULTIPLE)
        if own_summaries
        else page,
        "prompt.menu_tokens": 0 if symbolic else room(map(count, menus)),
        "prompt.action_tokens": max(room(map(count, echoes)), 64 if free else _MULTIPLE),
        "reply.trie_tokens": min(max(room(map(mask, listed)), _MULTIPLE), 2**16),
    }


def _prompt_tokens(config: Config, member: Member, source: ModelSource) -> int:
    """Room for the longest history, as far as the model has that."""
    words, reply = source.vocabulary.with_system(config.prompt.system), config.reply
    tags = (f"<{ACTION_TAG}>", f"<{REMARK_TAG}>") if reply.force_tags else ("", "")
    text = member.environment.text
    sizes, wording = host_dialogue.sizes(config.prompt, text), text.wording
    prompter = Prompter(wording, words, config.trial, config.prompt, sizes, tags)
    longest_reply = reply.longest + (reply.thinking_tokens + 1) * config.model.thinking
    left = (source.arch.max_positions or 2**24) - longest_reply
    return max(
        min(prompter.capacity, max(_PROMPT_TOKENS, 2 * prompter.least), left), prompter.least
    )
