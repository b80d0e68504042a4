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

# The stored format: the folder for each field of `TrainState`. That of any optimizer is `adam`.
_ITEMS = {"model": "model", "optimizer": "adam", "reference": "reference"}


class _Mismatch(ValueError):
    """Of a checksum, which unlike a file that cannot be read shows on every process."""


class _Unreadable(LamerError):
    """A checkpoint is damaged, or gone."""


@dataclasses.dataclass
class _Kept:
    """Orbax's `PreservationPolicy`: the latest, the best, and those that are kept for good.

    Weights show that they have diverged only in the step after them. So the latest checkpoint that
    is known to be sound stays too.
    """

    config: CheckpointConfig
    best: Best
    sound: int = -1  # the last step whose weights have given a finite gradient

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        surplus = self.surplus(steps)
        return [step not in surplus for step in steps]

    def surplus(self, steps: Sequence[int]) -> list[int]:
        """Returns those of the checkpoints that need not be kept."""
        sound = max((step for step in steps if step <= self.sound), default=min(steps, default=0))
        kept = {*sorted(steps)[-self.config.keep :], self.best.among(list(steps)), sound}
        return [step for step in steps if step not in kept and not self.config.keeps(step)]


class Checkpoints:
    """Arrays are stored under plain names, free of Flax's and Optax's classes and of any mesh.

    Without `saving` the folder is only read. Leaving the context waits for a save in progress.
    """

    def __init__(
        self, folder: os.PathLike, saving: CheckpointConfig | None = None, best: Best | None = None
    ) -> None:
        self._folder = epath.Path(folder if "://" in str(folder) else os.path.abspath(folder))
        self._timeout = (saving or CheckpointConfig()).timeout
        self._kept = _Kept(saving, best or Best(saving)) if saving else None
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self._kept,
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
        return self._manager.latest_step()

    def steps(self) -> list[int]:
        return sorted(self._manager.all_steps())

    def choose(self, step: int | None) -> int:
        """Returns `step` if there is such a checkpoint, and for None the latest."""
        if not (steps := self.steps()):
            raise LamerError(f"{self._folder} holds no checkpoint yet. Train for longer first.")
        if step is not None and step not in steps:
            raise LamerError(f"There is no checkpoint of step {step}. Choose from {steps}.")
        return steps[-1] if step is None else step

    def save(self, step: int, state: TrainState) -> None:
        """Returns once the arrays are on the host; the files are written in the background."""
        items = {name: _arrays(tree) for name, tree in _stored(state).items()}
        sums = {name: checksums(arrays) for name, arrays in items.items()}
        args = ocp.args.Composite(**{name: ocp.args.StandardSave(x) for name, x in items.items()})
        with self._writing():
            self._manager.save(step, args=args, force=True, custom_metadata={"checksums": sums})

    def confirm(self, step: int) -> None:
        """Takes note that the weights up to `step` are sound, and deletes what is surplus then."""
        assert self._kept is not None
        self._kept.sound = step
        if self._kept.surplus(self.steps()):
            self.wait()  # for the checkpoint that takes their place
            with self._writing():
                for surplus in self._kept.surplus(self.steps()):
                    self._manager.delete(surplus)

    def prepare(self, state: TrainState) -> None:
        """Compiles what a save needs, so that no later step has to."""
        arrays = (array for tree in _stored(state).values() for array in _arrays(tree).values())
        checksums({f"{x.shape} {x.dtype} {x.sharding}": x for x in arrays})

    def wait(self) -> None:
        with self._writing():
            self._manager.wait_until_finished()

    def restore(self, step: int, like: TrainState) -> TrainState:
        """Onto the shardings of `like`, whichever saved it. Frozen weights are None."""
        with self._naming_a_good_one(step, _stored(like)):
            found = self._restore(step, _stored(like))
        return like._replace(
            **{field: found[item] for field, item in _ITEMS.items() if item in found}
        )

    def restore_model(self, step: int, like: Decoder) -> Decoder:
        with self._naming_a_good_one(step, items := {"model": like.trained()}):
            return self._restore(step, items)["model"]

    def read(self, step: int, like: Decoder, names: list[str]) -> dict[str, np.ndarray]:
        """Those of the named weights that are stored, in the host's memory."""
        part = {name: leaf for name, leaf in named_leaves(like).items() if name in names}
        kinds = dict.fromkeys(part, ocp.RestoreArgs(restore_type=np.ndarray))
        args = ocp.args.PyTreeRestore(part, kinds, partial_restore=True)
        with self._reading(step), ocp.PyTreeCheckpointer() as reader:
            arrays = reader.restore(self._folder / str(step) / "model", args=args) if part else {}
            self._verify(step, "model", arrays)
        return arrays

    def _verify(self, step: int, item: str, arrays: dict[str, Any]) -> None:
        """The files have no checksums of their own for arrays. Nor has one of version 0.1.0."""
        stored = (self._manager.metadata(step).custom_metadata or {}).get("checksums", {})
        for name, found in checksums(arrays).items() if stored else ():
            if stored.get(item, {}).get(name) != found:
                raise _Mismatch(f"it is damaged, as {item}/{name} does not match its checksum")

    @contextlib.contextmanager
    def _naming_a_good_one(self, step: int, like: dict[str, Any]) -> Iterator[None]:
        try:
            yield
        except _Unreadable as error:
            if jax.process_count() > 1 and not isinstance(error.__cause__, _Mismatch):
                raise  # The others may have read their shards, and would not look on.
            traceback.clear_frames(error.__traceback__)  # There may be no room for two.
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
        with self._reading(step):
            stored = self._manager.item_metadata(step)["model"].tree
            shapes = {name: tuple(array.shape) for name, array in stored.items()}
        for name, array in named_leaves(like).items():
            if shapes.get(name) != array.shape:
                raise LamerError(
                    f"{name} has shape {shapes.get(name)} in {self._folder / str(step)}, but the "
                    f"config needs {array.shape}. Use the model and the settings of the run: a "
                    "model from scratch is tied to its game."
                )

    def _reading(self, step: int) -> contextlib.AbstractContextManager[None]:
        return _explained(
            f"Cannot read {self._folder / str(step)}",
            "If a run has just replaced it, try again. If it is damaged, move it away: the "
            "latest checkpoint that is left is used.",
            _Unreadable,
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        what = f"Cannot save to {self._folder}"
        with _explained(
            what, "Check the disk's space and permissions, then resume with the same command."
        ):
            try:
                yield
            except TimeoutError as error:
                if error.errno is not None:  # The system's, and not Orbax's.
                    raise
                raise LamerError(
                    f"{what}: it was not done within {self._timeout} s. Raise checkpoint.timeout "
                    "or use faster storage, then resume."
                ) from error


def _stored(state: TrainState) -> dict[str, Any]:
    fields = state._replace(model=state.model.trained())._asdict()
    return {_ITEMS[name]: tree for name, tree in fields.items() if jax.tree.leaves(tree)}


def _arrays(tree: Any) -> dict[str, Any]:
    """An optimizer's state may be one bare array, which has no name."""
    return {name or "state": array for name, array in named_leaves(tree).items()}


@contextlib.contextmanager
def _explained(what: str, mend: str, kind: type[LamerError] = LamerError) -> Iterator[None]:
    try:
        yield
    except LamerError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds.
        # A device or a host has failed, and the files are not to blame.
        if isinstance(error, jax.errors.JaxRuntimeError) or exhausted(error) or is_loss(error):
            raise
        raise kind(f"{what}: {first_line(error)[:200]}. {mend}") from error
