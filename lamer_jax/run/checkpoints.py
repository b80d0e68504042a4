"""Asynchronous Orbax checkpoints of the weights and of Adam's moments."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import jax
import orbax.checkpoint as ocp

from lamer_jax.errors import LamerError, first_line
from lamer_jax.learn.update import Learner
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.weights import named_leaves


class Checkpoints:
    """Arrays are stored under plain names, free of Flax's and Optax's classes and of any mesh.

    Without `keep` the folder is only read. Leaving the context waits for a save in progress.
    """

    def __init__(self, folder: Path, keep: int | None = None) -> None:
        self._folder = folder.absolute()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep,
            create=keep is not None,
            read_only=keep is None,
            cleanup_tmp_directories=keep is not None,
        )
        handlers = {item: ocp.StandardCheckpointHandler() for item in Learner._fields}
        self._manager = ocp.CheckpointManager(self._folder, options=options, item_handlers=handlers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._writing():
            self._manager.close()

    def latest(self) -> int | None:
        return self._manager.latest_step()

    def choose(self, step: int | None) -> int:
        """Returns `step` if there is such a checkpoint, and for None the latest."""
        steps = sorted(self._manager.all_steps())
        if not steps:
            raise LamerError(f"{self._folder} holds no checkpoint yet. Train for longer first.")
        if step is not None and step not in steps:
            raise LamerError(f"There is no checkpoint of step {step}. Choose from {steps}.")
        return steps[-1] if step is None else step

    def save(self, step: int, learner: Learner) -> None:
        """Returns once the arrays are on the host; the files are written in the background."""
        items = {
            name: ocp.args.StandardSave(named_leaves(tree))
            for name, tree in learner._asdict().items()
        }
        with self._writing():
            self._manager.save(step, args=ocp.args.Composite(**items), force=True)

    def wait(self) -> None:
        with self._writing():
            self._manager.wait_until_finished()

    def restore(self, step: int, like: Learner) -> Learner:
        return Learner(**self._restore(step, like._asdict()))

    def restore_model(self, step: int, like: Decoder) -> Decoder:
        return self._restore(step, {"model": like})["model"]

    def _restore(self, step: int, like: dict[str, Any]) -> dict[str, Any]:
        here = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        targets = {
            item: {
                name: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=here)
                for name, leaf in named_leaves(tree).items()
            }
            for item, tree in like.items()
        }
        self._check_shapes(step, targets["model"])
        args = {item: ocp.args.StandardRestore(target) for item, target in targets.items()}
        with self._reading(step):
            stored = self._manager.restore(step, args=ocp.args.Composite(**args))
        return {
            item: jax.tree.unflatten(
                jax.tree.structure(tree), [stored[item][name] for name in targets[item]]
            )
            for item, tree in like.items()
        }

    def _check_shapes(self, step: int, wanted: dict[str, Any]) -> None:
        with self._reading(step):
            stored = self._manager.item_metadata(step)["model"].tree
            shapes = {name: tuple(array.shape) for name, array in stored.items()}
        for name, array in wanted.items():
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
        )

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return _explained(
            f"Cannot save to {self._folder}",
            "Check the disk's space and permissions, then resume with the same command.",
        )


@contextlib.contextmanager
def _explained(what: str, mend: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax and TensorStore raise many kinds.
        raise LamerError(f"{what}: {first_line(error)[:200]}. {mend}") from error
