"""Estimates the bytes of a program's large arrays on one device. No compiler is asked."""

from lamer_jax.learn.microbatch import Microbatching, logit_rows
from lamer_jax.model.blockwise_attention import SCORES_AT_ONCE
from lamer_jax.model.tree_attention import call_shape
from lamer_jax.rollout.sizes import RolloutSizes
from lamer_jax.sizing.job import Job

Parts = dict[str, int]  # bytes, by what they hold

_SIZED = ("KV cache", "activations")  # the parts that depend on the chosen sizes


def sized_bytes(parts: Parts) -> int:
    """Returns the bytes that smaller sizes would lower."""
    return sum(parts.get(name, 0) for name in _SIZED)


def fixed_bytes(parts: Parts) -> int:
    """Returns the bytes that no size changes much."""
    return sum(parts.values()) - sized_bytes(parts)


def state(job: Job) -> Parts:
    """Returns the bytes that stay on a device between the programs."""
    weights = job.weights
    return {
        "weights": weights.model_bytes // job.shards,
        "optimizer": weights.optimizer_bytes // job.shards,
    }


def rollout(job: Job, sizes: RolloutSizes, trials: int) -> Parts:
    """Returns the bytes that a device holds while a batch of `trials` is played."""
    arch = job.arch
    context = job.lengths.longest_context
    if job.fsdp > 1:
        copied_weights = job.weights.total
    elif job.dtype != "float32":
        copied_weights = job.weights.trained
    else:
        copied_weights = 0
    prefilled = sizes.prefill_lanes * sizes.prefill_tokens
    if job.kernels.cache == "plain":
        scores = 3 * 4 * prefilled * context * arch.heads // job.tensor
    else:
        scores = prefilled * context * job.itemsize  # the mask
    cache_rows = sizes.prefill_lanes * context * job.layer_cache_bytes
    logits = 3 * 4 * sizes.lanes * arch.vocab
    return state(job) | {
        "sampling copy": copied_weights * job.itemsize // job.tensor,
        "KV cache": sizes.lanes * job.lane_bytes,
        "activations": prefilled * job.activation_bytes + scores + cache_rows + logits,
        "trials": 2 * job.lengths.record_bytes * trials // job.replicas,
    }


def update(job: Job, microbatching: Microbatching) -> Parts:
    """Returns the bytes that a device holds during the update."""
    arch = job.arch
    tokens, remat = microbatching
    kept_by_attention, temporary = _attention(job, tokens)
    layer = tokens * job.activation_bytes + kept_by_attention
    if job.kernels.loops_over(arch):  # The loop keeps few values, but in float32.
        kept_per_layer = 4 * tokens * (arch.width + (0 if remat else job.projected_entries))
    else:
        kept_per_layer = tokens * arch.width * job.itemsize if remat else layer
    # The gradient's sum so far, and one microbatch's. A loop over layers stacks the weights too.
    copies = 3 if job.kernels.loops_over(arch) else 2
    layers_at_work = 2 * arch.period if job.kernels.loops_over(arch) else 2
    head = job.head_weights // job.tensor
    logits = 4 * 4 * arch.vocab * logit_rows(tokens, job.device.platform)
    return state(job) | {
        "gradients": copies * 4 * job.weights.trained // job.shards,
        "activations": arch.layers * kept_per_layer + layers_at_work * layer + temporary,
        "logits": logits + 4 * head * (1 if arch.lora else 3),
        "trials": 2 * job.lengths.record_bytes * job.batches.trials,
    }


def _attention(job: Job, tokens: int) -> tuple[int, int]:
    """Returns the bytes that a layer's attention keeps for its gradient, and its temporary ones."""
    kernel = job.kernels.update
    heads = job.arch.heads // job.tensor
    if kernel not in ("plain", "cudnn"):
        return 0, 4 * 4 * SCORES_AT_ONCE[job.device.platform]
    blocks, queries, keys = call_shape(tokens, min(job.lengths.longest_context, tokens))
    gathered = blocks * keys * job.layer_cache_bytes
    if kernel == "plain":
        scores = 4 * blocks * queries * keys * heads
        return gathered + 2 * scores, scores
    mask = blocks * queries * keys * job.itemsize
    return gathered, mask + 4 * blocks * keys * heads * job.arch.head_size * job.itemsize
