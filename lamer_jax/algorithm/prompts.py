"""The prompts and replies of a batch as text, and a batch with other prompts. On the host."""

from typing import Any

import numpy as np

from lamer_jax.errors import LamerError
from lamer_jax.rollout.trials import Trials
from lamer_jax.text.dialogue import Dialogue
from lamer_jax.text.grammar import ACTION_TAG, REMARK_TAG
from lamer_jax.text.pages import encodable

_MULTIPLE = 256  # Each width is compiled by itself, so longer prompts get room in these steps.


def messages(dialogue: Dialogue, trials: Trials) -> np.ndarray:
    """Returns str[tasks, trials, steps]: each prompt without its chat template, or ""."""
    texts = np.full(trials.live.shape, "", object)
    for at in zip(*np.nonzero(trials.live), strict=True):
        before, after = _template(dialogue, bool(trials.reflection[at]))
        ids = trials.tokens[at][len(before) : trials.prompt_length[at] - len(after)]
        texts[at] = dialogue.vocabulary.decode(ids)
    return texts


def replies(dialogue: Dialogue, trials: Trials) -> np.ndarray:
    """Returns str[tasks, trials, steps]: each reply without its end token, or ""."""
    words = dialogue.vocabulary
    texts = np.full(trials.live.shape, "", object)
    for at in zip(*np.nonzero(trials.live), strict=True):
        ids = trials.tokens[at][trials.prompt_length[at] :][: trials.reply_length[at]].tolist()
        texts[at] = words.decode(token for token in ids if token not in words.end)
    return texts


def encoded(
    dialogue: Dialogue, trials: Trials, given: Any, max_positions: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the arguments of `Trials.with_prompts` for the `given` messages.

    A message that has not changed keeps the ids that it was sampled with.
    """
    texts = np.asarray(given, object)
    if texts.shape != trials.live.shape or not all(isinstance(x, str) for x in texts[trials.live]):
        raise LamerError(
            f"The prompts must be strings in the shape {trials.live.shape}, [tasks, trials, "
            "steps]. Start from the array that algorithm.prompts(trials) returns, and edit its "
            "strings."
        )
    unchanged = texts == messages(dialogue, trials)
    prompts = {}
    for at in zip(*np.nonzero(trials.live), strict=True):
        if unchanged[at]:
            prompts[at] = trials.tokens[at][: trials.prompt_length[at]].tolist()
        else:
            prompts[at] = _encode(dialogue, texts[at], bool(trials.reflection[at]))
        context = len(prompts[at]) + int(trials.reply_length[at])
        if max_positions is not None and context > max_positions:
            raise LamerError(
                f"A new prompt and its reply have {context} tokens, but the model takes "
                f"{max_positions} at most. Shorten the prompt."
            )

    width = max(map(len, prompts.values()), default=0)
    capacity = dialogue.prompt.capacity
    width = capacity if width <= capacity else width + -width % _MULTIPLE
    tokens = np.zeros((*texts.shape, width), np.int32)
    lengths = np.zeros(texts.shape, np.int32)
    for at, ids in prompts.items():
        tokens[at][: len(ids)] = ids
        lengths[at] = len(ids)
    return tokens, lengths


def _template(dialogue: Dialogue, reflection: bool) -> tuple[list[int], list[int]]:
    """Returns the ids before and after a step's message, with any tag that is forced."""
    words = dialogue.vocabulary
    tag = dialogue.grammar.forced(REMARK_TAG if reflection else ACTION_TAG)
    return list(words.before), [*words.after, *words.encode(tag)]


def _encode(dialogue: Dialogue, message: str, reflection: bool) -> list[int]:
    before, after = _template(dialogue, reflection)
    try:
        ids = [*before, *dialogue.vocabulary.encode(encodable(message)), *after]
    except ValueError:
        raise LamerError(
            f"The prompt {message[:80]!r} cannot be spelled with the model's vocabulary. A model "
            "from scratch knows only the symbols in algorithm.tokenizer.get_vocab()."
        ) from None
    if not ids:
        raise LamerError("A new prompt is empty. A reply needs at least one token before it.")
    return ids
