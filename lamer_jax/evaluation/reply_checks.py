"""Notices replies that are nearly all unusable, or never win, and says what to change."""

import numpy as np

from lamer_jax import console
from lamer_jax.algorithm.bound import BoundEnvironment
from lamer_jax.config import mix
from lamer_jax.distributed import hosts
from lamer_jax.rollout.attempts import Attempts
from lamer_jax.rollout.trials import Trials

_NEARLY_ALL = 0.9
_FEWEST = 4  # replies, below which a share says too little
_EXAMPLE_CHARACTERS = 200


def warn(env: BoundEnvironment, trials: Trials) -> None:
    """Says so, once for each environment, if nearly all replies of a batch on the host are lost."""
    turns = trials.live & ~trials.reflection
    is_empty = trials.valid & (trials.remark_length == 0)
    cases = [
        ("turns have no valid action", turns, ~trials.valid, "reply.max_tokens"),
        (
            "reflections have no remark",
            trials.reflection,
            ~trials.valid | is_empty,
            "reply.reflection_tokens",
        ),
    ]
    for problem, among, is_lost, limit in cases:
        lost = np.asarray(among & is_lost)
        total = int(among.sum())
        if total < _FEWEST or lost.sum() < _NEARLY_ALL * total or problem in env.warned_of:
            continue
        env.warned_of.add(problem)
        example = _reply(env, trials, np.unravel_index(lost.argmax(), lost.shape))
        message = f"{lost.sum()} of {total} {problem}, such as {example!r}."
        hosts.say(f"Warning: {mix.about(env.name, message)} {_fix(env, trials, lost, limit)}")


def suggest_no_wins(env: BoundEnvironment, attempts: Attempts) -> None:
    """Says how to declare a user's environment to have no wins, if it seems to be only scored."""
    if not env.game.has_wins or env.config.env.name not in ("custom", "dataset"):
        return
    rewards = attempts.reward[attempts.path != 0]
    if not attempts.won.any() and len(np.unique(rewards)) > 1:
        console.say_once(
            "No attempt has won, although the attempts earn different rewards. An untrained model "
            "may simply not have won yet, and then you need not change anything. If nothing counts "
            "as a win in this environment, set has_wins = False on its class, or set env.has_wins "
            "to false for a dataset. The main score is then the return of each attempt."
        )


def _reply(env: BoundEnvironment, trials: Trials, where: tuple) -> str:
    """Returns the text of one step's reply. A long one loses its middle."""
    start = trials.prompt_length[where]
    ids = trials.tokens[where][start : start + trials.reply_length[where]]
    text = env.dialogue.vocabulary.decode(ids)
    if len(text) <= _EXAMPLE_CHARACTERS:
        return text
    half = _EXAMPLE_CHARACTERS // 2
    return f"{text[:half]} … {text[-half:]}"


def _fix(env: BoundEnvironment, trials: Trials, lost: np.ndarray, limit: str) -> str:
    """Returns the likely fix for the `lost` replies, whose tokens the key `limit` limits."""
    config = env.config
    if np.mean(trials.cut_reply[lost]) > 0.5:
        fix = (
            f"Most of these replies have reached their token limit. Raise {limit}, now "
            f"{config.get(limit)}"
        )
        if config.reply.reasoning:
            fix += ", or set reply.reasoning to false"
        if config.reply.mask == "none":
            fix += ". If the model never writes the tags, set reply.mask to grammar"
        return f"{fix}."
    if np.mean(trials.valid[lost]) > 0.5:
        return (
            "The tags are empty. Change prompt.wording.reflect so that it asks more clearly for a "
            "remark, or use a warm start."
        )
    return (
        "The model does not follow the reply format. Set reply.mask to grammar, which makes the "
        "built-in sampler enforce the format, or explain the format more clearly in prompt.wording."
    )
