"""What happens when a device runs out of memory: smaller sizes, and at last advice."""

import contextlib
import math
import resource
import sys
from collections.abc import Iterator
from typing import Any

import jax

from lamer_jax.algorithm.bound import BoundEnvironment
from lamer_jax.algorithm.programs import NoRoom
from lamer_jax.config import Config
from lamer_jax.distributed import hosts
from lamer_jax.errors import LamerError, exhausted, first_line
from lamer_jax.learn.microbatch import Microbatching
from lamer_jax.rollout.sizes import RolloutSizes

_FAILURES = (NoRoom, jax.errors.JaxRuntimeError, ValueError)


class WeightsLost(LamerError):
    """An update ran out of memory after it had taken over the weights. Smaller sizes are set."""


def retries(
    env: BoundEnvironment, batch: Any = None, donated: Any = None, evaluates: bool = False
) -> Iterator[contextlib.AbstractContextManager[None]]:
    """Repeats a block with ever smaller sizes, for as long as it runs out of memory.

        for retry in retries(env):
            with retry:
                trials = jax.block_until_ready(...)

    The block is an update on `batch`, which gives up the arrays `donated`. Without a batch it is a
    rollout, for training unless it `evaluates`.
    """
    stage = "rollout" if batch is None else "update"
    has_succeeded = False

    def sizes() -> RolloutSizes | Microbatching:
        if batch is not None:
            return env.microbatching_for(batch)
        return env.sizes.evaluation if evaluates else env.sizes.training

    @contextlib.contextmanager
    def guarded() -> Iterator[None]:
        nonlocal has_succeeded
        try:
            yield
            has_succeeded = True
        except _FAILURES as error:
            if not _is_out_of_memory(error):
                raise
            failed = sizes()
            # Other processes would not know that this one has failed while running.
            if isinstance(error, NoRoom) or jax.process_count() == 1:
                env.sizes = env.sizes.smaller_than(failed)
            if sizes() == failed:
                raise _explanation(env.config, stage, error) from error

    yield guarded()
    while not has_succeeded:
        hosts.say(f"Out of device memory for the {stage}. Trying again with {sizes()}.")
        if any(array.is_deleted() for array in jax.tree.leaves(donated)):
            raise WeightsLost(
                "The update ran out of device memory, and the weights were lost with it. Repeat "
                "the call. The run then continues from its latest checkpoint, with sizes that need "
                "less memory."
            )
        yield guarded()


@contextlib.contextmanager
def explained(config: Config, stage: str) -> Iterator[None]:
    """Turns running out of device memory into an error that says what to change."""
    try:
        yield
    except _FAILURES as error:
        if not _is_out_of_memory(error):
            raise
        raise _explanation(config, stage, error) from error


def advice(config: Config, stage: str) -> str:
    """Lists the settings that lower the memory of "weights", "rollout" or "update"."""
    fixes = []
    if stage == "rollout":
        fixes += [
            f"set rollout.{key} (now {n}) to auto" for key, n in config.rollout if n != "auto"
        ]
    if stage == "update":
        train = config.train
        if train.remat is False:
            fixes.append("set train.remat to auto")
        if train.microbatch_tokens != "auto":
            fixes.append(f"set train.microbatch_tokens (now {train.microbatch_tokens}) to auto")
        if config.model.attention == "plain":
            fixes.append("set model.attention to blockwise_update")
    fixes.append("raise mesh.tensor" if stage == "rollout" else "raise mesh.fsdp or mesh.tensor")
    fixes.append("use more devices")
    if config.model.from_scratch:
        fixes.append("make model.scratch smaller")
    elif not config.model.lora.rank:
        fixes.append("train with LoRA (model.lora.rank)")
    if stage != "weights":
        fixes.append("shorten prompt.max_tokens and the reply limits")
    text = f"{', '.join(fixes[:-1])}, or {fixes[-1]}."
    return text[0].upper() + text[1:]


def peak_bytes() -> int:
    """Returns the most that one of this process's devices has held, or on a CPU the process."""
    peak = max((d.memory_stats() or {}).get("peak_bytes_in_use", 0) for d in jax.local_devices())
    if peak:
        return peak
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return resident if sys.platform == "darwin" else 1024 * resident


def device_bytes(tree: Any) -> int:
    """Returns what one device holds of arrays, or of shapes with shardings."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, NoRoom) or exhausted(error)


def _explanation(config: Config, stage: str, error: Exception) -> LamerError:
    return LamerError(
        f"Out of device memory for the {stage} ({first_line(error)[:200]}). "
        f"{advice(config, stage)} `lamer plan` shows what a config needs."
    )
