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
from lamer_jax.model.cache import Cache, Reuse, empty_cache
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.sharding import TABLE, Hardware
from lamer_jax.rollout import branching, generate, progress
from lamer_jax.rollout.branching import Round
from lamer_jax.rollout.generate import Context
from lamer_jax.rollout.prefill import prefill
from lamer_jax.rollout.progress import MemoryOverride, Progress, select
from lamer_jax.rollout.sizes import RolloutSizes, replies_awaited
from lamer_jax.rollout.trials import Trials
from lamer_jax.text.dialogue import Dialogue
from lamer_jax.text.game import INVALID
from lamer_jax.text.ids import Ids
from lamer_jax.text.writer import Attempt

# For a benchmark: (a step's key, its usual limit) -> its reply's limit, at most `max_reply`
ReplyLimit = Callable[[jax.Array, jax.Array], jax.Array]


class _Loop(NamedTuple):
    """The state of one replica's rollout between two passes."""

    ticket: jax.Array  # int[lanes]: the place of each lane's trial in the queue
    progress: Progress  # [lanes]
    context: Context  # [lanes]
    cache: Cache
    record: Trials  # [trials, steps]
    remembered: Attempt | None  # [trials, attempts - 1], under `overrides`
    trunks: Progress | None  # [tasks]: see `branching.py`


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
    reply_limit: ReplyLimit | None = None,
    overrides: MemoryOverride | None = None,
    environment: int = 0,
) -> tuple[Trials, Attempt | None]:
    """Plays one trial for each of the [tasks, trials] keys, on the tasks of `Dialogue.task_keys`.

    Each replica plays an equal share, and waits for no other. A token's randomness comes from its
    trial's key, its step and its index, so the replica and the lane that draw it do not matter.

    With `overrides`, one for each trial, it also returns each trial's own attempts. Both are flat.
    `environment` is recorded in the trials.
    """
    tasks, per_task = trial_keys.shape
    # A task whose trials go to several replicas is drawn on each.
    together = math.gcd(per_task, trial_keys.size // hardware.replicas)
    task_keys = jax.tree.map(lambda x: jnp.repeat(x, per_task // together, 0), task_keys)
    keys = task_keys, trial_keys.reshape(-1, together)
    play = functools.partial(_play, dialogue, split, sampling, sizes, hardware.kernels, reply_limit)
    by_replica = jax.P(TABLE["trials"])
    specs = hardware.specs(model), by_replica, by_replica, by_replica
    trials, memories = hardware.on_each(play, specs, by_replica)(model, *keys, overrides)
    trials = jax.tree.map(lambda x: x.reshape(tasks, per_task, *x.shape[1:]), trials)
    trials = trials._replace(environment=jnp.where(trials.live, environment, trials.environment))
    return jax.lax.with_sharding_constraint(trials, hardware.by_task(tasks)), memories


def _play(
    dialogue: Dialogue,
    split: Split,
    sampling: SamplingConfig,
    sizes: RolloutSizes,
    kernels: Kernels,
    reply_limit: ReplyLimit | None,
    model: Decoder,
    task_keys: jax.Array,
    trial_keys: jax.Array,
    overrides: MemoryOverride | None,
) -> tuple[Trials, Attempt | None]:
    """Plays one replica's share of the trials, and returns their [trials, steps] and memories.

    Lanes advance on their own, and a free lane takes the next trial.
    """
    model = model.for_sampling()
    count = trial_keys.size
    per_task = trial_keys.shape[1]
    lanes = min(sizes.lanes, count)
    prepared = dialogue.prepare(task_keys, split)
    quorum = max(min(dialogue.quorum, lanes // 2), replies_awaited(kernels.platform, lanes))
    # A task's trials start in neighbouring lanes. Trials of different tasks share the rules.
    group = math.gcd(lanes, per_task)
    if group == 1:
        group = lanes

    def new_cache() -> Cache:
        context, prompt = dialogue.longest_context, dialogue.prompt.capacity
        return empty_cache(model.arch, lanes, context, model.dtype, kernels, prompt)

    reuse = Reuse.of(jax.eval_shape(new_cache))
    seeds = jax.vmap(progress.seed_of)(task_keys)

    @jax.named_scope("reset")
    def begin(trial: jax.Array, wanted: jax.Array) -> Progress:
        """Returns the start of each lane's `trial`. Only the lanes that are `wanted` need one."""
        trial = jnp.minimum(trial, count - 1)
        task = trial // per_task
        starts = dialogue.open(jax.tree.map(lambda x: x[task], prepared), wanted, split)
        override = jax.tree.map(lambda x: x[trial], overrides)
        return jax.vmap(functools.partial(progress.begin, dialogue))(starts, seeds[task], override)

    @jax.named_scope("reset")
    def restart(now: Progress, active: jax.Array) -> Progress:
        """Gives each lane that begins a later attempt the start that its schedule has chosen."""
        if not dialogue.rules.chooses_starts:
            return now
        wanted = active & now.restarts
        starts = dialogue.reopen(now.start, now.chosen, wanted)
        restarted = jax.vmap(functools.partial(progress.restart, dialogue))(now, starts)
        return select(wanted, restarted, now)

    # This and `close_contexts` are called before the loop and in it. `jit` traces them only once.
    @jax.jit
    @jax.named_scope("prompt")
    @jax.vmap
    def open_context(trial: jax.Array, now: Progress, in_cache: Ids) -> Context:
        """Returns the context of a lane's next step."""
        key = jax.random.fold_in(trial_keys.ravel()[jnp.minimum(trial, count - 1)], now.step)
        prompt, dropped = progress.prompt(dialogue, now)
        legal = dialogue.legal(now.state)
        limit = dialogue.grammar.limit(now.reflection)
        if reply_limit is not None:
            limit = reply_limit(key, limit)
        opened = generate.open_context(dialogue, prompt, dropped, now.reflection, legal, limit, key)
        return generate.reusing(opened, in_cache, reuse)

    close_contexts = jax.jit(jax.vmap(functools.partial(close_context, dialogue)))

    def donors(trial: jax.Array) -> jax.Array:
        """Returns, for each lane, the lane that plays the earliest trial of the same task."""
        same = trial[:, None] // per_task == trial // per_task
        return jnp.where(same, trial, trial.max() + 1).argmin(-1)

    def iterate(queue: Round, loop: _Loop) -> _Loop:
        """Prefills, decodes, applies the finished replies, and gives free lanes new trials."""
        trial = queue.trial(loop.ticket)
        active = trial < count
        context, cache = prefill(
            model, sizes, kernels, loop.context, loop.cache, active, donors(trial)
        )
        context, cache = generate.decode(
            model, dialogue.grammar, sampling, kernels, context, cache, active, quorum, group=group
        )

        replied = active & generate.finished(dialogue.grammar, context)
        first = jax.vmap(progress.first_turn)(loop.progress)
        wanted = replied & ~loop.progress.reflection
        served = dialogue.serve(context.reply, first, loop.progress.attempt, wanted)
        after, steps = close_contexts(loop.progress, context, served)
        replying = jnp.where(replied, trial, count)
        record = _put(loop.record, (replying, loop.progress.step), steps)
        remembered = loop.remembered
        if after.override is not None:
            remembered = _put(remembered, replying, after.override.attempts)
        freed = replied & queue.is_over(after)
        trunks = queue.keep(loop.trunks, trial, after, freed)

        ticket = jnp.where(freed, loop.ticket.max() + jnp.cumsum(freed), loop.ticket)
        trial = queue.trial(ticket)
        now = select(replied, after, loop.progress)
        now = select(freed, queue.resume(begin(trial, freed & (trial < count)), trial), now)
        now = restart(now, trial < count)
        opened = open_context(trial, now, generate.in_cache(context, reuse))
        context = select(replied, opened, context)
        return _Loop(ticket, now, context, cache, record, remembered, trunks)

    def play(queue: Round, record: Trials | None) -> _Loop:
        """Plays the trials of a round, and adds their steps to `record`, or to an empty one."""
        ticket = jnp.arange(lanes)
        trial = queue.trial(ticket)
        first = restart(queue.resume(begin(trial, trial < count), trial), trial < count)
        context = open_context(trial, first, Ids.empty(lanes, dialogue.max_context))
        if record is None:
            flags = first.reflection
            served = jax.eval_shape(dialogue.serve, context.reply, flags, first.attempt, flags)
            _, steps = jax.eval_shape(close_contexts, first, context, served)
            shape = count, dialogue.trial.max_steps
            record = jax.tree.map(lambda x: jnp.zeros((*shape, *x.shape[1:]), x.dtype), steps)
        remembered = None if overrides is None else overrides.attempts
        loop = _Loop(ticket, first, context, new_cache(), record, remembered, queue.trunks)
        return jax.lax.while_loop(
            lambda x: (queue.trial(x.ticket) < count).any(), functools.partial(iterate, queue), loop
        )

    if split == "train" and dialogue.trial.branches:
        tasks = jnp.arange(0, count, per_task)
        like_trunks = jax.eval_shape(begin, tasks, tasks < count)
        like_record = jax.eval_shape(lambda: play(Round(), None).record)
        record = branching.in_two_rounds(play, like_trunks, like_record)
        memories = None
    else:
        loop = play(Round(), None)
        record, memories = loop.record, loop.remembered
    if not dialogue.can_fail:
        return record, memories
    blank = jax.tree.map(jnp.zeros_like, record)._replace(failed=record.failed)
    return select(record.failed.any(-1), blank, record), memories


def _put(table: Any, where: Any, rows: Any) -> Any:
    """Writes `rows` into each array of `table`. An index that is out of bounds writes nothing."""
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
        environment=jnp.int32(0),
        policy_hash=jnp.uint32(0),
        shared=jnp.array(False),
        remark_length=jnp.asarray(result.remark_length),
        remark_hash=jnp.asarray(result.remark_hash),
        **result.info._asdict(),
    )
