"""The record of a batch of trials."""

from typing import Any, NamedTuple

import jax
import numpy as np


class Trials(NamedTuple):
    """One entry for each step (a turn or a reflection), in the order in which they happened.

    Every field has the leading axes [tasks, trials, steps]. A trial's unused steps are all 0.
    """

    tokens: jax.Array  # int[..., max_context]: the prompt, then the reply as it was sampled
    prompt_length: jax.Array
    reply_length: jax.Array
    log_probs: jax.Array  # float[..., max_reply]: the sampler's, for each reply token
    grammar_states: jax.Array  # int[..., max_reply]: the state before each reply token
    legal: jax.Array  # bool[..., actions], or the edges of a `TrieGrammar`
    limit: jax.Array  # of the reply's length; with `legal` and the states it gives each mask
    attempt: jax.Array  # from 0; a reflection belongs to the attempt that follows it
    reflection: jax.Array  # bool
    valid: jax.Array  # bool: the reply held a well-formed action or remark
    reward: jax.Array
    won: jax.Array  # bool: this turn won the game
    # int[..., rows, cols]: a game's observation before and after a turn. For a text environment
    # int[..., prompt.observation_tokens]: its ids, and then -1.
    before: jax.Array
    after: jax.Array
    anchor: jax.Array  # uint32[..., 2]: a hash of the observation before a turn; 0 for reflections
    action: jax.Array  # uint32: a hash of a turn's action, as later prompts show it
    mistake: jax.Array  # uint32: for a turn that lost the game, a hash of what went wrong; else 0
    value: jax.Array  # the value head's estimate before the reply; 0 without one
    dropped_tokens: jax.Array  # history that did not fit into the prompt
    reused_tokens: jax.Array  # the part of the prompt that was in the cache already
    lane_passes: jax.Array  # float: the reply's tokens, and its share of the idle lanes' passes
    # These are 0 but for a text environment.
    score: jax.Array  # its side value after a turn
    kind: jax.Array  # of the task, as an index into its `kinds`
    trimmed: jax.Array  # this turn's pages or legal actions that did not fit
    failed: jax.Array  # bool: it could not be played. All other fields of the trial are then 0.
    # A rollout fills these too. They have defaults for `Trials` that are built by hand.
    entropy: Any = None  # of the distributions that the reply's tokens were drawn from, summed
    choice: Any = None  # uint32: 1 + a game's action, or a hash of a text action; 0 for none
    done: Any = None  # bool: the game itself has ended with this turn
    cut_feedback: Any = None  # bool: this turn's feedback did not fit
    metrics: Any = None  # uint32[..., slots, 2]: a hash of a name, or 0, and a float32's bits
    raised: Any = None  # bool: the environment raised on this reply, which lost the trial
    cut_history: Any = None  # bool: later prompts show only part of this summary, action or remark
    cut_reply: Any = None  # bool: the reply, or its thinking, reached its limit

    @property
    def live(self) -> jax.Array:
        """Which steps happened."""
        return self.reply_length > 0


def won_within(trials: Trials, attempts: int) -> jax.Array:
    """bool[tasks, trials, attempts]: whether the first 1, 2, ... attempts held a win."""
    return (trials.won[..., None] & (trials.attempt[..., None] <= np.arange(attempts))).any(-2)
