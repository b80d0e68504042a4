"""Asynchronous Orbax checkpoints of the weights and of Adam's moments."""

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
        self._manager = ocp.CheckpointManager(self._folder, options=options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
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
        self._manager.save(step, args=ocp.args.Composite(**items), force=True)

    def wait(self) -> None:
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
        args = {item: ocp.args.StandardRestore(target) for item, target in targets.items()}
        try:
            stored = self._manager.restore(step, args=ocp.args.Composite(**args))
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            raise LamerError(
                f"Cannot restore {self._folder / str(step)}: {first_line(error)[:200]}. If the "
                "config changes the model's shapes (a model from scratch is tied to its board "
                "size), undo that. If the checkpoint is damaged, move it away to use an earlier one."
            ) from error
        return {
            item: jax.tree.unflatten(
                jax.tree.structure(tree), [stored[item][name] for name in targets[item]]
            )
            for item, tree in like.items()
        }
