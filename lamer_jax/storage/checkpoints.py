"""Asynchronous Orbax checkpoints of the trained weights and of the optimizer's state."""

import contextlib
import dataclasses
import os
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from lamer_jax.config import CheckpointConfig
from lamer_jax.distributed.hosts import is_loss
from lamer_jax.errors import LamerError, exhausted, first_line
from lamer_jax.learn.update import TrainState
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.weights import named_leaves
from lamer_jax.storage.best import Best
from lamer_jax.storage.checksums import checksums

# The stored format: the folder for each field of `TrainState`. Every optimizer's folder is `adam`.
# The state's step is the checkpoint's own number.
_ITEMS = {"params": "model", "optimizer": "adam", "reference": "reference"}


class _ChecksumMismatch(ValueError):
    """An array does not match its checksum. Unlike a read error, this shows on every process."""


class _Unreadable(LamerError):
    """A checkpoint is damaged, or gone."""


@dataclasses.dataclass
class _RetentionPolicy:
    """Orbax's `PreservationPolicy`, which keeps the latest, best and permanent checkpoints.

    Weights show that they have diverged only in the step after them. So the latest checkpoint that
    is known to be sound stays too.
    """

    config: CheckpointConfig
    best: Best
    sound: int = -1  # the last step whose weights have given a finite gradient

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        """Returns whether to keep each of Orbax's checkpoints."""
        steps = [checkpoint.step for checkpoint in checkpoints]
        surplus = self.surplus(steps)
        return [step not in surplus for step in steps]

    def surplus(self, steps: Sequence[int]) -> list[int]:
        """Returns the `steps` whose checkpoints need not be kept."""
        sound = max((step for step in steps if step <= self.sound), default=min(steps, default=0))
        latest = sorted(steps)[-self.config.keep :]
        kept = {*latest, self.best.among(list(steps)), sound}
        return [step for step in steps if step not in kept and not self.config.keeps(step)]


class Checkpoints:
    """Saves and restores the checkpoints in a folder.

    Arrays are stored under plain names, free of Flax's and Optax's classes and of any mesh.

    Without `saving` the folder is only read. Leaving the context waits for a save in progress.
    """

    def __init__(
        self, folder: os.PathLike, saving: CheckpointConfig | None = None, best: Best | None = None
    ) -> None:
        self._folder = epath.Path(folder if "://" in str(folder) else os.path.abspath(folder))
        self._timeout = (saving or CheckpointConfig()).timeout
        self._retention = _RetentionPolicy(saving, best or Best(saving)) if saving else None
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self._retention,
            create=saving is not None,
            cleanup_tmp_directories=saving is not None,
            # For the writes, and for each barrier at which the hosts meet around them.
            async_options=ocp.AsyncOptions(timeout_secs=self._timeout),
        )
        handlers = {item: ocp.StandardCheckpointHandler() for item in _ITEMS.values()}
        with _explained(f"Cannot open {self._folder}", "Check the path and its permissions."):
            self._manager = ocp.CheckpointManager(
                self._folder, options=options, item_handlers=handlers
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is None or jax.process_count() == 1:  # Or it might wait for a lost process.
            with self._writing():
                self._manager.close()

    def latest(self) -> int | None:
        """Returns the step of the latest checkpoint, or None if there is none."""
        return self._manager.latest_step()

    def steps(self) -> list[int]:
        """Returns the steps of all checkpoints, in rising order."""
        return sorted(self._manager.all_steps())

    def choose(self, step: int | None) -> int:
        """Returns `step`, or the latest step for None. Raises an error if it has no checkpoint."""
        steps = self.steps()
        if not steps:
            raise LamerError(
                f"{self._folder} holds no checkpoint yet. Train until the run has saved one."
            )
        if step is not None and step not in steps:
            raise LamerError(f"There is no checkpoint of step {step}. Choose from {steps}.")
        return steps[-1] if step is None else step

    def save(self, step: int, state: TrainState) -> None:
        """Starts to save `state` as the checkpoint of `step`.

        It returns once the arrays are on the host. The files are written in the background.
        """
        items = {name: _arrays(tree) for name, tree in _stored(state).items()}
        sums = {name: checksums(arrays) for name, arrays in items.items()}
        args = ocp.args.Composite(**{name: ocp.args.StandardSave(x) for name, x in items.items()})
        with self._writing():
            self._manager.save(step, args=args, force=True, custom_metadata={"checksums": sums})

    def confirm(self, step: int) -> None:
        """Records that the weights up to `step` are sound, and deletes surplus checkpoints."""
        assert self._retention is not None
        self._retention.sound = step
        if self._retention.surplus(self.steps()):
            self.wait()  # for the checkpoint that takes their place
            with self._writing():
                for surplus in self._retention.surplus(self.steps()):
                    self._manager.delete(surplus)

    def prepare(self, state: TrainState) -> None:
        """Compiles what a save needs, so that no later step has to."""
        one_of_each_kind = {}
        for tree in _stored(state).values():
            for array in _arrays(tree).values():
                one_of_each_kind[f"{array.shape} {array.dtype} {array.sharding}"] = array
        checksums(one_of_each_kind)

    def wait(self) -> None:
        """Waits for a save in progress, and raises an error if it has failed."""
        with self._writing():
            self._manager.wait_until_finished()

    def restore(self, step: int, like: TrainState) -> TrainState:
        """Returns the state of `step` with the shardings of `like`, whichever mesh saved it.

        Frozen weights are None in the result.
        """
        with self._suggesting_a_readable_step(step, _stored(like)):
            restored = self._restore(step, _stored(like))
        fields = {field: restored[item] for field, item in _ITEMS.items() if item in restored}
        number = jax.make_array_from_callback((), like.step.sharding, lambda _: np.int32(step))
        return like._replace(**fields, step=number)

    def restore_model(self, step: int, like: Decoder) -> Decoder:
        """Returns the trained weights of `step` with the shardings of `like`."""
        items = {"model": like.trained()}
        with self._suggesting_a_readable_step(step, items):
            return self._restore(step, items)["model"]

    def read(self, step: int, like: Decoder, names: list[str]) -> dict[str, np.ndarray]:
        """Returns those of the named weights that `like` has, read into the host's memory."""
        part = {name: leaf for name, leaf in named_leaves(like).items() if name in names}
        kinds = dict.fromkeys(part, ocp.RestoreArgs(restore_type=np.ndarray))
        args = ocp.args.PyTreeRestore(part, kinds, partial_restore=True)
        with self._reading(step), ocp.PyTreeCheckpointer() as reader:
            arrays = reader.restore(self._folder / str(step) / "model", args=args) if part else {}
            self._verify(step, "model", arrays)
        return arrays

    def _verify(self, step: int, item: str, arrays: dict[str, Any]) -> None:
        """Raises `_ChecksumMismatch` if an array differs from the one that was saved.

        Orbax's files have no checksums of their own for arrays. A checkpoint of version 0.1.0 lacks
        ours too, and is not checked.
        """
        stored = (self._manager.metadata(step).custom_metadata or {}).get("checksums", {})
        if not stored:
            return
        for name, checksum in checksums(arrays).items():
            if stored.get(item, {}).get(name) != checksum:
                raise _ChecksumMismatch(
                    f"it is damaged, as {item}/{name} does not match its checksum"
                )

    @contextlib.contextmanager
    def _suggesting_a_readable_step(self, step: int, like: dict[str, Any]) -> Iterator[None]:
        """Adds the latest readable checkpoint's step to an error about an unreadable one."""
        try:
            yield
        except _Unreadable as error:
            if jax.process_count() > 1 and not isinstance(error.__cause__, _ChecksumMismatch):
                raise  # Other processes may have read their shards, and would not join the search.
            traceback.clear_frames(error.__traceback__)  # Two states may not fit in memory.
            for other in sorted(set(self._manager.all_steps()) - {step}, reverse=True):
                with contextlib.suppress(LamerError):
                    self._restore(other, like)
                    break
            else:
                raise LamerError(f"{error} No other checkpoint here can be read.") from error
            raise LamerError(
                f"{error} The last good checkpoint is that of step {other}."
            ) from error

    def _restore(self, step: int, like: dict[str, Any]) -> dict[str, Any]:
        """Reads and verifies each item of `like`, and returns trees of the same structure."""
        targets = {item: _arrays(tree) for item, tree in like.items()}
        self.check_shapes(step, like["model"])
        args = {item: ocp.args.StandardRestore(target) for item, target in targets.items()}
        with self._reading(step):
            stored = self._manager.restore(step, args=ocp.args.Composite(**args))
            for item in like:
                self._verify(step, item, stored[item])
        return {
            item: jax.tree.unflatten(
                jax.tree.structure(tree), [stored[item][name] for name in targets[item]]
            )
            for item, tree in like.items()
        }

    def check_shapes(self, step: int, like: Decoder) -> None:
        """Raises an error unless the checkpoint has each weight of `like`, in the same shape."""
        with self._reading(step):
            stored = self._manager.item_metadata(step)["model"].tree
            shapes = {name: tuple(array.shape) for name, array in stored.items()}
        for name, array in named_leaves(like).items():
            if shapes.get(name) != array.shape:
                raise LamerError(
                    f"{name} has shape {shapes.get(name)} in {self._folder / str(step)}, but the "
                    f"config needs {array.shape}. Use the same model and settings as the run did. "
                    "The shapes of a model from scratch also depend on its game."
                )

    def _reading(self, step: int) -> contextlib.AbstractContextManager[None]:
        """Returns a context that turns errors in reading a checkpoint into `_Unreadable`."""
        return _explained(
            f"Cannot read {self._folder / str(step)}",
            "If a running job has just replaced this checkpoint, try again. If it is damaged, move "
            "its folder elsewhere, and the latest remaining checkpoint will be used.",
            _Unreadable,
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Turns errors and timeouts in saving into a `LamerError` that says what to do."""
        what = f"Cannot save to {self._folder}"
        with _explained(
            what, "Check the disk's space and permissions, then resume with the same command."
        ):
            try:
                yield
            except TimeoutError as error:
                if error.errno is not None:  # The timeout is the system's, and not Orbax's.
                    raise
                raise LamerError(
                    f"{what}: it was not done within {self._timeout} s. Raise checkpoint.timeout "
                    "or use faster storage, then resume."
                ) from error


def _stored(state: TrainState) -> dict[str, Any]:
    """Returns the parts of a state that are saved, by the name of their folder."""
    fields = state._replace(params=state.params.trained())._asdict()
    return {item: fields[name] for name, item in _ITEMS.items() if jax.tree.leaves(fields[name])}


def _arrays(tree: Any) -> dict[str, Any]:
    """Returns a tree's arrays by name. An optimizer's state may be one array without a name."""
    return {name or "state": array for name, array in named_leaves(tree).items()}


@contextlib.contextmanager
def _explained(what: str, advice: str, kind: type[LamerError] = LamerError) -> Iterator[None]:
    """Turns a storage error into a `kind` that says `what` failed, and why, and gives `advice`."""
    try:
        yield
    except LamerError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds.
        # A device or a host has failed, and the files are not to blame.
        if isinstance(error, jax.errors.JaxRuntimeError) or exhausted(error) or is_loss(error):
            raise
        raise kind(f"{what}: {first_line(error)[:200]}. {advice}") from error
