"""The record of a batch of trials."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np


class Trials(NamedTuple):
    """A batch of played trials, as a pytree of arrays.

    A trial is a sequence of steps in the order in which they happened, and a step is a turn or a
    reflection. Every field has the leading axes [tasks, trials, steps]. All fields are 0 for the
    steps that a trial did not use.

    Fields that are not listed here are internal.

    Attributes:
        tokens: The ids of the prompt and then of the reply, int[..., max_context].
        prompt_length: The number of tokens in the prompt.
        reply_length: The number of tokens in the reply.
        log_probs: The sampler's log-probability of each reply token, float[..., max_reply].
        attempt: The attempt's number, from 0. A reflection belongs to the next attempt.
        reflection: Whether the step is a reflection.
        valid: Whether the reply held a well-formed action or remark.
        reward: The step's reward.
        won: Whether this turn won the game.
        done: Whether the game itself ended with this turn.
        value: PPO's estimate of the return before the reply, or 0 with other estimators.
        anchor: A hash of the observation before a turn, uint32[..., 2].
        before: A game's observation before a turn.
        after: A game's observation after a turn.
        shared: Whether the step is part of a first attempt that all trials of its task share.
        failed: Whether a text environment failed to play the trial, which then has no steps.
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
    # The next four are 0, except in a text environment.
    score: jax.Array  # the environment's side value after a turn
    kind: jax.Array  # of the task, as an index into its `kinds`
    trimmed: jax.Array  # this turn's pages or legal actions that did not fit
    failed: jax.Array  # bool: it could not be played. All other fields of the trial are then 0.
    entropy: jax.Array  # of the distributions that the reply's tokens were drawn from, summed
    choice: jax.Array  # uint32: 1 + a game's action, or a hash of a text action; 0 for none
    done: jax.Array  # bool: the game itself has ended with this turn
    cut_feedback: jax.Array  # bool: this turn's feedback did not fit
    metrics: jax.Array  # uint32[..., slots, 2]: a hash of a name, or 0, and a float32's bits
    raised: jax.Array  # bool: the environment raised on this reply, which lost the trial
    cut_history: jax.Array  # bool: later prompts show only part of this summary, action or remark
    cut_reply: jax.Array  # bool: the reply, or its thinking, reached its limit
    environment: jax.Array  # its index among the environments of the run
    policy_hash: jax.Array  # uint32: of the step and of the weights that sampled it
    shared: jax.Array  # bool: a turn of the first attempt that all trials of its task share
    remark_length: jax.Array  # the tokens of a reflection's remark; 0 if that is blank or invalid
    remark_hash: jax.Array  # uint32: of such a remark's tokens, and otherwise 0

    @property
    def live(self) -> jax.Array:
        """A mask of the steps that were played, bool[tasks, trials, steps]."""
        return self.reply_length > 0

    @property
    def is_copy(self) -> jax.Array:
        """A mask of the steps that are copies from an earlier trial, bool[tasks, trials, steps].

        With `trial.shared_first_attempt`, all trials of a task hold the same first attempt. Its
        steps count as copies in every trial but the first.
        """
        return self.shared & (self.shared.cumsum(1) > 1)

    @property
    def reply_mask(self) -> jax.Array:
        """A mask of the reply tokens in `log_probs`, bool[tasks, trials, steps, tokens]."""
        return self.reply_length[..., None] > np.arange(self.log_probs.shape[-1])

    def with_prompts(self, tokens: Any, lengths: Any) -> "Trials":
        """Returns a copy of the trials that has new prompts and the same replies.

        `tokens` is int[tasks, trials, steps, width], and includes the chat template. `lengths`
        gives the number of tokens in each prompt, which must be at least 1 for a step that was
        played. The field `log_probs` keeps the sampler's values.
        """
        new, prompt_length = _replace_prompts(
            self.only("tokens", "prompt_length", "reply_length", "log_probs"), tokens, lengths
        )
        return self._replace(tokens=new, prompt_length=prompt_length)

    def only(self, *names: str) -> "Trials":
        """Returns a copy that keeps only the named fields, and has None in all others.

        Use it to avoid passing unused arrays to a compiled function.
        """
        fields = dict.fromkeys(Trials._fields) | {name: getattr(self, name) for name in names}
        return Trials(**fields)  # type: ignore[arg-type]


@jax.jit
def _replace_prompts(
    trials: Trials, prompts: jax.Array, lengths: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the `tokens` and `prompt_length` of steps whose replies follow the new prompts."""
    chex.assert_equal_shape([trials.reply_length, lengths, prompts[..., 0]])
    width = prompts.shape[-1]
    lengths = jnp.where(trials.live, jnp.clip(lengths, 1, width), 0).astype(jnp.int32)
    index = jnp.arange(width + trials.log_probs.shape[-1])
    in_reply = index - lengths[..., None]
    source = trials.prompt_length[..., None] + in_reply
    replies = jnp.take_along_axis(trials.tokens, source, axis=-1, mode="clip")
    replies = jnp.where(in_reply < trials.reply_length[..., None], replies, 0)
    prompts = prompts.at[..., index].get(mode="clip").astype(jnp.int32)
    return jnp.where(in_reply < 0, prompts, replies), lengths


def won_within(trials: Trials, attempts: int) -> jax.Array:
    """Returns whether the first 1, 2, ... attempts held a win, bool[tasks, trials, attempts]."""
    return (trials.won[..., None] & (trials.attempt[..., None] <= np.arange(attempts))).any(-2)
