"""Reads a decoder's weights from safetensors files."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import nnx

from lamer_jax.errors import LamerError, first_line
from lamer_jax.model.architecture import Architecture
from lamer_jax.model.decoder import Decoder


def named_leaves(tree: Any) -> dict[str, Any]:
    """A pytree's arrays under names such as `layers.0.mlp.up_proj.weight`, in leaf order."""
    names = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        # The last part is Flax's own name for the array inside a `Param`.
        names[name.removesuffix(".value").removesuffix(".raw_value")] = leaf
    return names


def abstract_decoder(arch: Architecture, dtype: str) -> Decoder:
    """A decoder with shapes in place of weights."""
    return jax.eval_shape(lambda: Decoder(arch, nnx.Rngs(0), dtype))


def load_decoder(arch: Architecture, paths: Sequence[Path], dtype: str = "float32") -> Decoder:
    """Checks every file's header, and then reads the weights, one at a time, as float32."""
    abstract = abstract_decoder(arch, dtype)
    shapes = {
        name if name.startswith("lm_head") else f"model.{name}": leaf.shape
        for name, leaf in named_leaves(abstract).items()
    }
    with contextlib.ExitStack() as stack:
        files = {}
        for path in paths:
            file = stack.enter_context(_open(path))
            files.update(dict.fromkeys(file.keys(), file))
        _check(files, shapes, paths[0].parent if paths else Path())
        weights = []
        for name in shapes:
            weight = files[name].get_tensor(name).astype(np.float32)
            if not np.isfinite(weight).all():
                raise LamerError(f"The weight {name} holds NaN or infinity. Use undamaged files.")
            weights.append(jnp.asarray(weight))
    return jax.tree.unflatten(jax.tree.structure(abstract), weights)


def _open(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, framework="numpy")
    except (OSError, safetensors.SafetensorError) as error:
        raise LamerError(
            f"The weight file {path.resolve()} is truncated or damaged ({first_line(error)}). "
            "Delete it, and download or copy it again."
        ) from error


def _check(files: dict[str, Any], shapes: dict[str, tuple[int, ...]], folder: Path) -> None:
    def refuse(problem: str) -> LamerError:
        return LamerError(
            f"The weights in {folder} do not match config.json: {problem}. "
            "Take all the files from one unquantized causal language model."
        )

    for name, shape in shapes.items():
        if name not in files:
            raise refuse(f"{name} is missing")
        found = files[name].get_slice(name)
        if tuple(found.get_shape()) != shape:
            raise refuse(f"{name} has shape {tuple(found.get_shape())}, not {shape}")
        if found.get_dtype() not in ("F32", "F16", "BF16"):
            raise refuse(f"{name} has type {found.get_dtype()}")
    for name in sorted(files.keys() - shapes.keys()):
        # Some files repeat a tied embedding, or store RoPE's frequencies.
        if name != "lm_head.weight" and not name.endswith("inv_freq"):
            raise refuse(f"the decoder has no place for {name}")
