"""The loop that plays a batch of trials on a fixed number of lanes."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from envs_jax import Split
from lamer_jax.config import SamplingConfig
from lamer_jax.model.attention import Kernels
from lamer_jax.model.cache import Cache, empty_cache
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.sharding import TABLE, Hardware
from lamer_jax.rollout import generate, progress
from lamer_jax.rollout.generate import Context
from lamer_jax.rollout.prefill import prefill
from lamer_jax.rollout.progress import MemoryOverride, Progress, select
from lamer_jax.rollout.sizes import RolloutSizes, replies_awaited
from lamer_jax.rollout.trials import Trials
from lamer_jax.text.dialogue import Dialogue
from lamer_jax.text.game import INVALID
from lamer_jax.text.ids import Ids
from lamer_jax.text.prompt import Memory


class Probe(NamedTuple):
    """What a benchmark may add to a rollout."""

    # (a step's key, its usual limit) -> the most tokens of its reply, no more than `max_reply`
    limit: Callable[[jax.Array, jax.Array], jax.Array] = lambda key, usual: usual
    # (the phase that has just ended, int[lanes]) -> the same numbers
    mark: Callable[[str, jax.Array], jax.Array] = lambda phase, numbers: numbers


class _Loop(NamedTuple):
    trial: jax.Array  # int[lanes]: which one each lane plays; past the last if the lane is idle
    progress: Progress  # [lanes]
    context: Context  # [lanes]
    cache: Cache
    record: Trials  # [trials, steps]
    memories: Memory | None  # [trials]


def rollout(
    model: Decoder,
    task_keys: jax.Array,
    trial_keys: jax.Array,
    *,
    dialogue: Dialogue,
    split: Split,
    sampling: SamplingConfig,
    sizes: RolloutSizes,
    hardware: Hardware,
    probe: Probe | None = None,
    overrides: MemoryOverride | None = None,
) -> tuple[Trials, Memory | None]:
    """Plays one trial for each of the [tasks, trials] keys, on the tasks of `Dialogue.task_keys`.

    Each replica plays an equal share, and waits for no other. A token's randomness comes from its
    trial's key, its step and its index, so the replica and the lane that draw it do not matter.

    With `overrides`, one for each trial, it also returns each trial's own memory. Both are flat.
    """
    tasks, per_task = trial_keys.shape
    # A task whose trials go to several replicas is drawn on each.
    together = math.gcd(per_task, trial_keys.size // hardware.replicas)
    task_keys = jax.tree.map(lambda x: jnp.repeat(x, per_task // together, 0), task_keys)
    keys = task_keys, trial_keys.reshape(-1, together)
    play = functools.partial(
        _play, dialogue, split, sampling, sizes, hardware.kernels, probe or Probe()
    )
    shared_out = jax.P(TABLE["trials"])
    specs = hardware.specs(model), shared_out, shared_out, shared_out
    trials, memories = hardware.on_each(play, specs, shared_out)(model, *keys, overrides)
    trials = jax.tree.map(lambda x: x.reshape(tasks, per_task, *x.shape[1:]), trials)
    return jax.lax.with_sharding_constraint(trials, hardware.by_task(tasks)), memories


def _play(
    dialogue: Dialogue,
    split: Split,
    sampling: SamplingConfig,
    sizes: RolloutSizes,
    kernels: Kernels,
    probe: Probe,
    model: Decoder,
    task_keys: jax.Array,
    trial_keys: jax.Array,
    overrides: MemoryOverride | None,
) -> tuple[Trials, Memory | None]:
    """One replica's [trials, steps]. Lanes advance on their own, and a free one takes the next."""
    model = model.for_sampling()
    count, per_task = trial_keys.size, trial_keys.shape[1]
    lanes = min(sizes.lanes, count)
    prepared = dialogue.prepare(task_keys, split)
    quorum = max(min(dialogue.quorum, lanes // 2), replies_awaited(kernels.platform, lanes))
    # A task's trials start in neighbouring lanes. Trials of different tasks share the rules.
    group = math.gcd(lanes, per_task) if math.gcd(lanes, per_task) > 1 else lanes

    @jax.named_scope("reset")
    def begin(trial: jax.Array, wanted: jax.Array) -> Progress:
        task = jnp.minimum(trial, count - 1) // per_task
        starts = dialogue.open(jax.tree.map(lambda x: x[task], prepared), wanted, split)
        return jax.vmap(functools.partial(progress.begin, dialogue))(starts)

    @jax.named_scope("prompt")
    @jax.vmap
    def open_context(trial: jax.Array, now: Progress, in_cache: Ids) -> Context:
        trial = jnp.minimum(trial, count - 1)
        key = jax.random.fold_in(trial_keys.ravel()[trial], now.step)
        prompt, dropped = progress.prompt(
            dialogue, now, jax.tree.map(lambda x: x[trial], overrides)
        )
        legal = dialogue.legal(now.state)
        limit = probe.limit(key, dialogue.grammar.limit(now.reflection))
        return generate.open_context(
            dialogue, prompt, dropped, now.reflection, legal, limit, key, in_cache
        )

    close_contexts = jax.vmap(functools.partial(close_context, dialogue))

    def donors(trial: jax.Array) -> jax.Array:
        """For each lane, the one that plays the earliest trial of the same task."""
        same = trial[:, None] // per_task == trial // per_task
        return jnp.where(same, trial, trial.max() + 1).argmin(-1)

    def mark(phase: str, context: Context) -> Context:
        return context._replace(filled=probe.mark(phase, context.filled))

    def iterate(loop: _Loop) -> _Loop:
        active, context = loop.trial < count, mark("game", loop.context)
        context, cache = prefill(
            model, sizes, kernels, context, loop.cache, active, donors(loop.trial)
        )
        context, cache = generate.decode(
            model,
            dialogue.grammar,
            sampling,
            kernels,
            mark("prefill", context),
            cache,
            active,
            quorum,
            group=group,
        )
        context = mark("decode", context)

        replied = active & generate.finished(dialogue.grammar, context)
        first = jax.vmap(progress.first_turn)(loop.progress)
        served = dialogue.serve(context.reply, first, replied & ~loop.progress.reflection)
        after, steps = close_contexts(loop.progress, context, served)
        replying = jnp.where(replied, loop.trial, count)
        record = _put(loop.record, (replying, loop.progress.step), steps)
        memories = loop.memories and _put(loop.memories, replying, after.history.memory)

        freed = replied & after.done
        trial = jnp.where(freed, loop.trial.max() + jnp.cumsum(freed), loop.trial)
        now = select(replied, after, loop.progress)
        now = select(freed, begin(trial, freed & (trial < count)), now)
        opened = open_context(trial, now, Ids(context.tokens, context.filled))
        return _Loop(trial, now, select(replied, opened, context), cache, record, memories)

    trial = jnp.arange(lanes)
    first = begin(trial, trial < count)
    context = open_context(trial, first, Ids.empty(lanes, dialogue.max_context))
    served = jax.eval_shape(dialogue.serve, context.reply, first.reflection, first.reflection)
    record = jax.tree.map(
        lambda x: jnp.zeros((count, dialogue.trial.max_steps, *x.shape[1:]), x.dtype),
        jax.eval_shape(close_contexts, first, context, served)[1],
    )
    cache = empty_cache(model.arch, lanes, dialogue.longest_context, model.dtype, kernels)
    loop = _Loop(trial, first, context, cache, record, overrides and overrides.memory)
    *_, record, memories = jax.lax.while_loop(lambda x: (x.trial < count).any(), iterate, loop)
    if not dialogue.can_fail:
        return record, memories
    blank = jax.tree.map(jnp.zeros_like, record)._replace(failed=record.failed)
    return select(record.failed.any(-1), blank, record), memories


def _put(table: Any, where: Any, rows: Any) -> Any:
    return jax.tree.map(lambda x, y: x.at[where].set(y, mode="drop"), table, rows)


@jax.named_scope("environment")
def close_context(
    dialogue: Dialogue, now: Progress, context: Context, served: Any, last: Any = False
) -> tuple[Progress, Trials]:
    """Applies one lane's reply. Returns the trial's new progress and the step's record."""
    # A reply that is still running has hit its limit.
    outcome = jnp.maximum(dialogue.grammar.outcome(context.grammar_state), INVALID)
    after, result = progress.advance(
        dialogue, now, context.reply, context.grammar_states, outcome, served, last
    )
    return after, Trials(
        tokens=context.tokens,
        prompt_length=context.prompt_length,
        reply_length=context.reply.length,
        log_probs=context.log_probs,
        grammar_states=context.grammar_states,
        legal=context.legal,
        limit=context.limit,
        attempt=now.attempt,
        reflection=now.reflection,
        valid=outcome != INVALID,
        reward=result.reward,
        won=result.won,
        before=result.before,
        after=result.after,
        anchor=progress.anchor(dialogue, now),
        action=result.action,
        mistake=result.mistake,
        value=context.value,
        dropped_tokens=context.dropped,
        reused_tokens=context.reused,
        lane_passes=context.lane_passes,
        entropy=context.entropy,
        choice=result.choice,
        done=result.done,
        cut_reply=dialogue.grammar.reached_limit(
            context.reply.length, context.limit, context.grammar_states
        ),
        **result.info._asdict(),
    )
