"""Device memory: what a run needs, roughly, and what to change if that is too much."""

import contextlib
import math
import resource
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from lamer_jax.config import Config
from lamer_jax.errors import LamerError, exhausted, first_line
from lamer_jax.experiment.programs import Experiment
from lamer_jax.learn.gradient import LOGIT_ROWS
from lamer_jax.model.blockwise_attention import SCORES_AT_ONCE
from lamer_jax.model.cache import empty_cache
from lamer_jax.model.sharding import FSDP, TENSOR
from lamer_jax.model.tree_attention import call_shape


def advice(config: Config, stage: str) -> str:
    """The settings that lower the memory of "weights", "rollout" or "update", mildest first."""
    rollout, train = config.rollout, config.train
    lengths = "shorten prompt.max_tokens and the reply limits"
    mends = {
        "weights": [],
        "rollout": [
            f"lower rollout.lanes (now {rollout.lanes})",
            f"lower rollout.prefill_lanes (now {rollout.prefill_lanes})",
        ],
        "update": [
            *["set train.remat to true"] * (not train.remat),
            f"lower train.microbatch_tokens (now {train.microbatch_tokens})",
            *["set train.attention to blockwise"] * (config.model.attention == "plain"),
        ],
    }[stage]
    mends.append("raise mesh.tensor" if stage == "rollout" else "raise mesh.fsdp or mesh.tensor")
    mends.append("use more devices")
    if config.model.from_scratch:
        mends.append("make model.scratch smaller")
    elif not config.model.lora.rank:
        mends.append("train with LoRA (model.lora.rank)")
    mends += [lengths] * (stage != "weights")
    text = f"{', '.join(mends[:-1])}, or {mends[-1]}."
    return text[0].upper() + text[1:]


@contextlib.contextmanager
def explained(config: Config, stage: str) -> Iterator[None]:
    """Turns running out of device memory into an error that says what to change."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not exhausted(error):
            raise
        raise LamerError(
            f"Out of device memory for the {stage} ({first_line(error)[:200]}). "
            f"{advice(config, stage)} `lamer plan` shows what a config needs."
        ) from error


def peak_bytes() -> int:
    """The most that one of this process's devices has held; on a CPU, the process itself."""
    if peak := max(
        (d.memory_stats() or {}).get("peak_bytes_in_use", 0) for d in jax.local_devices()
    ):
        return peak
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return resident if sys.platform == "darwin" else 1024 * resident


def device_bytes(tree: Any) -> int:
    """What one device holds of arrays, or of shapes with shardings."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def estimate(experiment: Experiment) -> dict[str, dict[str, int]]:
    """For each program, the bytes of its large arrays on one device. No compiler is asked."""
    config, arch, hardware = experiment.training, experiment.arch, experiment.hardware
    train_state, context = experiment.abstract_state(), experiment.dialogue.max_context
    tensor, fsdp = hardware.mesh.shape[TENSOR], hardware.mesh.shape[FSDP]
    size = jnp.dtype(experiment.dtype).itemsize
    lanes = min(config.rollout.lanes, experiment.largest_batch // hardware.replicas)
    heads, length = arch.heads // tensor, experiment.microbatch_length

    def activations(tokens: int) -> int:
        """Of one layer, without attention's scores."""
        return (
            tokens * (4 * arch.mlp // tensor + 6 * heads * arch.head_size + 6 * arch.width) * size
        )

    converted = [
        w for w in jax.tree.leaves(train_state.model) if w.dtype.itemsize != size or fsdp > 1
    ]
    copy = sum(w.size for w in converted) * size // tensor
    prefill = min(config.rollout.prefill_lanes, lanes) * config.rollout.prefill_tokens
    kernels = hardware.kernels
    cache = jax.eval_shape(lambda: empty_cache(arch, lanes, context, experiment.dtype, kernels))
    blocks, queries, keys = call_shape(length, context)
    attention = {
        "plain": 3 * 4 * blocks * queries * keys * heads,  # all scores, and their gradient
        "cudnn": blocks * keys * (queries * size + 4 * heads * arch.head_size * size),
    }.get(kernels.update, 4 * 4 * SCORES_AT_ONCE[hardware.platform])
    pages = experiment.dialogue.page_words
    record = config.trial.max_steps * (context + 2 * experiment.dialogue.max_reply + pages) * 4
    kept = arch.layers * (length * arch.width * size if config.train.remat else activations(length))
    # The KL term's reference counts with the optimizer: only the update is given either.
    state = {"weights": device_bytes(train_state.model), "optimizer": device_bytes(train_state[1:])}
    return {
        "rollout": state
        | {
            "sampling copy": copy,
            "KV cache": sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache)) // tensor,
            "activations": activations(prefill)
            + 3 * 4 * (prefill * heads * context + lanes * arch.vocab),
            "trials": 2 * record * experiment.largest_batch // hardware.replicas,
        },
        "update": state
        | {
            # The sum so far, and one microbatch's.
            "gradients": 2 * device_bytes(train_state.model.trained()),
            "activations": kept + 2 * activations(length) + attention,
            "logits": 4
            * arch.vocab
            * (4 * LOGIT_ROWS[hardware.platform] + 3 * arch.width // tensor),
            "trials": 2 * record * config.train.trials,
        },
    }
