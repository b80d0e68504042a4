"""Estimates the seconds of a step's parts, from their arithmetic, their bytes and their kernels.

The estimates only have to rank sizes and meshes. The lower bounds are for users to read, and count
nothing but the arithmetic and the bytes that no implementation can avoid.
"""

import math
import statistics

from lamer_jax.learn.microbatch import Microbatching
from lamer_jax.rollout.sizes import RolloutSizes, replies_awaited
from lamer_jax.sizing.devices import GPUS_IN_A_HOST
from lamer_jax.sizing.job import Job

_EFFICIENCY = 0.6  # the share of a device's FLOP/s that large products reach
_KERNELS_IN_A_LAYER = 16  # in a forward pass
_KERNELS_BESIDE_THE_LAYERS = 40
_KERNELS_BETWEEN_REPLIES = 150  # for the game and the next prompt
_PROMPT_BYTES = 600  # that joining and recording a prompt move for each place in its array
_HOST_CALL_SECONDS = 3e-3  # beside the environment's own work
_NETWORK = 50e9  # bytes a second from one GPU to other hosts
# The tokens of real minibatches, as shares of the number that is assumed.
_REAL_LENGTHS = [percent / 100 for percent in range(70, 111, 2)]
_OPTIMIZER_BYTES = 32  # that are read and written for each trained weight


def decoding(job: Job, lanes: int, trials: int) -> float:
    """Estimates the seconds in which a replica decodes its `trials`."""
    lengths = job.lengths
    # Trials differ in length, so at the end the lanes run dry one by one.
    rounds = trials / lanes + (0.7 if lengths.steps > 1 else 0.3)
    one_pass = _pass(job, job.layer_weights + job.head_weights, lanes)
    one_pass += lanes * _bytes_of_a_context(job) / job.device.bandwidth
    between_replies = _KERNELS_BETWEEN_REPLIES * job.device.launch
    between_replies += lanes * lengths.longest_context * _PROMPT_BYTES / job.device.bandwidth
    if lengths.calls_host:
        between_replies += _HOST_CALL_SECONDS
    return rounds * lengths.steps * (lengths.reply * one_pass + between_replies)


def prefill(job: Job, sizes: RolloutSizes, trials: int) -> float:
    """Estimates the seconds in which a replica computes the prompts of its `trials`."""
    lengths = job.lengths
    # Each row copies its lane's cache, and then reads the copy.
    reading = 3 * sizes.prefill_lanes * lengths.prompt * job.cache_bytes / job.device.bandwidth
    one_pass = _pass(job, job.layer_weights, sizes.prefill_lanes * sizes.prefill_tokens) + reading

    def passes(prompts: float, tokens: int, together: float) -> float:
        """Estimates the passes for `prompts` of `tokens` each, which come `together` at a time.

        On average, a prompt's last row is half empty, and so is the last pass of a round.
        """
        rows = together * max(tokens / sizes.prefill_tokens + 0.5, 1)
        return prompts / together * max(rows / sizes.prefill_lanes + 0.5, 1)

    # The shorter the replies are, the more of them end with the same token.
    awaited = replies_awaited(job.device.platform, sizes.lanes)
    together = max(sizes.lanes / math.sqrt(lengths.reply), awaited)
    per_task = job.batches.trials_per_task
    first = passes(trials / per_task, lengths.first_prompt, max(sizes.lanes / per_task, 1))
    added = lengths.added + job.interval // 2
    later = passes(trials * (lengths.steps - 1), added, together)
    return (first + later) * one_pass


def microbatch(job: Job, microbatching: Microbatching) -> float:
    """Estimates the seconds of one microbatch's forward and backward pass, without its logits."""
    device = job.device
    weights = job.weights
    tokens, remat = microbatching
    seconds = _passes_in_the_update(job, remat) * _pass(job, job.layer_weights, tokens)
    seconds += 3 * 4 * weights.trained / job.shards / device.bandwidth  # to add up the gradients
    gathered = (3 if remat else 2) * weights.total * job.itemsize
    return seconds + _collective(job, (gathered + 4 * weights.trained) / job.tensor, job.fsdp)


def update(job: Job, microbatching: Microbatching) -> float:
    """Estimates the seconds of a batch's update."""
    batches = job.batches
    lengths = job.lengths
    tokens = microbatching.tokens
    # Each microbatch after the first repeats a prompt's prefix.
    repeated = lengths.prompt - lengths.added if lengths.steps > 1 else lengths.prompt
    room = max(tokens - repeated - lengths.reply / 2, 1)

    def turns_for(total: float) -> float:
        """Returns how many microbatches each replica gets of `total` tokens, as a fraction."""
        return (1 + max(total - tokens, 0) / room) / job.replicas

    # On average the last turn is half empty. A CPU's minibatch often fills just one or two
    # microbatches, and a wrong choice costs a second compilation. So there they are counted whole.
    turns = max(turns_for(job.minibatch_tokens) + 0.5, 1)
    if job.device.platform == "cpu":
        totals = [share * job.minibatch_tokens for share in _REAL_LENGTHS]
        turns = statistics.fmean(math.ceil(turns_for(total)) for total in totals)
    gradient_bytes = 4 * job.weights.trained / job.shards
    optimizer = _OPTIMIZER_BYTES * job.weights.trained / job.shards / job.device.bandwidth
    optimizer += _collective(job, 2 * gradient_bytes, job.data)
    minibatches = batches.epochs * batches.trials // batches.minibatch_trials
    return minibatches * (turns * microbatch(job, microbatching) + optimizer)


def least_rollout(job: Job, lanes: int, trials: int) -> float:
    """Returns a lower bound on the seconds in which a replica plays its `trials`."""
    device = job.device
    lengths = job.lengths
    weights = (job.layer_weights + job.head_weights) / job.tensor
    tokens = trials * lengths.steps * lengths.reply
    read = tokens / min(lanes, trials) * weights * job.itemsize
    read += tokens * _bytes_of_a_context(job)
    decoded = max(read / device.bandwidth, 2 * tokens * weights / device.flops)
    prefilled = 2 * trials * job.prefilled_tokens * job.layer_weights / job.tensor / device.flops
    return decoded + prefilled


def least_update(job: Job, remat: bool) -> float:
    """Returns a lower bound on the seconds of a batch's update."""
    batches = job.batches
    replies = job.lengths.steps * job.lengths.reply
    layers = _passes_in_the_update(job, remat) * (job.prefilled_tokens + replies)
    head = _passes_in_the_update(job, remat=False) * replies
    flops = 2 * (layers * job.layer_weights + head * job.head_weights)
    return batches.epochs * batches.trials * flops / (job.replicas * job.tensor * job.device.flops)


def _passes_in_the_update(job: Job, remat: bool) -> int:
    """Returns the cost of a forward and backward pass, in units of a forward pass.

    Frozen weights need no gradient, which saves one unit, and remat adds one.
    """
    return (2 if job.arch.lora else 3) + (1 if remat else 0)


def _mean_context(job: Job) -> float:
    """Returns the mean number of tokens that a token of a reply attends to."""
    return job.lengths.prompt + job.lengths.reply / 2


def _bytes_of_a_context(job: Job) -> float:
    """Returns the bytes of the cache that decoding a token moves. A state is also written."""
    return _mean_context(job) * job.cache_bytes + 2 * job.state_bytes


def _pass(job: Job, weights: int, tokens: int) -> float:
    """Estimates the seconds of a forward pass of `tokens` through that many `weights`."""
    arch = job.arch
    device = job.device
    attention = 4 * job.counts.queries * _mean_context(job) + 6 * job.counts.state
    arithmetic = tokens * (2 * weights + attention) / job.tensor / (_EFFICIENCY * device.flops)
    moved = weights * job.itemsize / job.tensor
    if tokens * job.activation_bytes > device.cache:
        moved += tokens * arch.layers * job.activation_bytes
    kernels = arch.layers * _KERNELS_IN_A_LAYER + _KERNELS_BESIDE_THE_LAYERS
    seconds = arithmetic + moved / device.bandwidth + kernels * device.launch
    if job.tensor > 1:  # Each layer sums its results over the replica twice.
        summed = 2 * tokens * arch.width * job.itemsize * (job.tensor - 1) / job.tensor
        link = device.link if job.tensor <= GPUS_IN_A_HOST else min(device.link, _NETWORK)
        seconds += 2 * arch.layers * (device.latency + summed / link)
    return seconds


def _collective(job: Job, size: float, replicas: int) -> float:
    """Estimates the seconds to gather or scatter `size` bytes among `replicas`."""
    if replicas == 1:
        return 0.0
    link = job.device.link
    if job.device.platform == "gpu" and job.replicas * job.tensor > GPUS_IN_A_HOST:
        link = min(link, _NETWORK)
    return job.device.latency + size * (replicas - 1) / replicas / link
