"""Reads a decoder's weights from safetensors files."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
from flax import nnx

from lamer_jax.errors import LamerError, first_line
from lamer_jax.model import adapter
from lamer_jax.model.architecture import Architecture
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.names import file_name, text_names

_HEAD = "lm_head.weight"
_COMPARED_ROWS = 4096  # of the head and the embedding, at a time


def named_leaves(tree: Any) -> dict[str, Any]:
    """Returns a pytree's arrays in leaf order, by names such as `layers.0.mlp.up_proj.weight`."""
    names = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        # The last part is Flax's own name for the array inside a `Param`.
        names[name.removesuffix(".value").removesuffix(".raw_value")] = leaf
    return names


def abstract_decoder(arch: Architecture, dtype: str) -> Decoder:
    """Returns a decoder with shapes in place of weights. Frozen matrices have `dtype`."""

    def build() -> Decoder:
        model = Decoder(dataclasses.replace(arch, layers=arch.period), nnx.Rngs(0), dtype)
        return model.in_compute_dtype().updated(model.trained())

    model = jax.eval_shape(build)
    return model.with_layers([model.layers[i % arch.period] for i in range(arch.layers)])


class WeightFiles(contextlib.ExitStack):
    """Checks every file's header against `arch`, and then reads weights or parts of them.

    An adapter among the `paths` is merged into what is read, unless that is asked for without it.
    """

    def __init__(self, arch: Architecture, paths: Sequence[Path]) -> None:
        super().__init__()
        plain = dataclasses.replace(arch, lora=None, value_head=False, adapter_rank=0)
        base = abstract_decoder(plain, "float32")
        self.shapes = {name: leaf.shape for name, leaf in named_leaves(base).items()}
        self._tensors: dict[str, Any] = {}  # that can be sliced, by their `file_name`
        self._adapters: list[adapter.Adapter] = []
        for path in paths:
            file = self.enter_context(_open(path))
            if path.name == adapter.WEIGHTS:
                self._adapters.append(adapter.Adapter(path.parent, file, self.shapes))
            else:
                for name, stored in text_names(file.keys()).items():
                    self._tensors[name] = file.get_slice(stored)
        shapes = {file_name(name): shape for name, shape in self.shapes.items()}
        _check_headers(self._tensors, shapes, paths[0].parent if paths else Path())
        if arch.tied and _HEAD in self._tensors and not self._head_is_the_embedding():
            raise LamerError(
                f"config.json in {paths[0].parent} ties the embeddings, but the weights hold an "
                "lm_head of their own, which transformers would use. Set tie_word_embeddings to "
                "false there."
            )

    def _head_is_the_embedding(self) -> bool:
        head, embedding = self._tensors[_HEAD], self._tensors[file_name("embed_tokens.weight")]
        rows = embedding.get_shape()[0]
        if head.get_shape() != embedding.get_shape():
            return False
        parts = (
            slice(first, min(first + _COMPARED_ROWS, rows))
            for first in range(0, rows, _COMPARED_ROWS)
        )
        return all(np.array_equal(head[part], embedding[part]) for part in parts)

    def read(
        self, name: str, index: Any = slice(None), dtype: Any = np.float32, merged: bool = True
    ) -> np.ndarray:
        """Returns the slice `index` of a weight, with any adapter added if `merged`.

        Raises a `LamerError` if the slice holds NaN or infinity.
        """
        stored = file_name(name)
        weight = self._tensors[stored][index]
        if merged:
            for lora in self._adapters:
                weight = lora.added(name, index, weight)
        weight = weight.astype(dtype, copy=False)
        if not np.isfinite(weight).all():
            raise LamerError(
                f"The weight {stored} holds NaN or infinity. The weight file may be damaged, so "
                "download or copy it again."
            )
        return weight

    def factor(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Returns a factor such as `layers.0.mlp.up_proj.adapter_a`, zero-padded to `shape`."""
        module, _, kind = name.rpartition(".")
        padded = np.zeros(shape, np.float32)
        for lora in self._adapters:
            if f"{module}.weight" not in lora.factors:
                continue
            b, a = lora.factors[f"{module}.weight"]
            factor = a if kind == "adapter_a" else b
            max_rank = shape[0] if kind == "adapter_a" else shape[1]
            if len(a) > max_rank:
                raise LamerError(
                    f"The adapter's {module} has a larger rank than {adapter.CONFIG} gives. "
                    "Download or copy the adapter's config and weights again."
                )
            padded[: factor.shape[0], : factor.shape[1]] = factor
        return padded

    def fingerprint(self) -> bytes:
        """Returns the first row of every weight, which tells one fine-tuned model from another."""
        return b"".join(self.read(name, slice(1)).tobytes() for name in self.shapes)


def load_decoder(like: Decoder, paths: Sequence[Path]) -> Decoder:
    """Fills in the shapes of `like` from the files. A process reads only its own devices' shards.

    LoRA's matrices are not in the files, and stay as they are in `like`. A value head is 0.
    """
    default = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    with WeightFiles(like.arch, paths) as files:

        def load(name: str, leaf: Any) -> jax.Array:
            if name not in files.shapes and isinstance(leaf, jax.Array):
                return leaf
            read = _reader(files, like.arch, name, leaf)
            array = jax.make_array_from_callback(leaf.shape, leaf.sharding or default, read)
            return array.block_until_ready()  # or copies would queue up in the host's memory

        weights = [load(name, leaf) for name, leaf in named_leaves(like).items()]
    return jax.tree.unflatten(jax.tree.structure(like), weights)


def load_when_run(like: Decoder, paths: Sequence[Path]) -> Decoder:
    """Does what `load_decoder` does, in a program that is being traced.

    The program reads the files when it runs, so that the weights are none of its constants.
    """
    leaves = named_leaves(like)
    shapes = {name: x for name, x in leaves.items() if isinstance(x, jax.ShapeDtypeStruct)}

    def read() -> dict[str, np.ndarray]:
        with WeightFiles(like.arch, paths) as files:
            return {
                name: _reader(files, like.arch, name, shape)(slice(None))
                for name, shape in shapes.items()
            }

    WeightFiles(like.arch, paths).close()  # A bad file should raise now, and not in the callback.
    unplaced = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in shapes.items()}
    leaves |= jax.pure_callback(read, unplaced)
    return jax.tree.unflatten(jax.tree.structure(like), leaves.values())


def _reader(
    files: WeightFiles, arch: Architecture, name: str, like: Any
) -> Callable[[Any], np.ndarray]:
    """Returns a function from an index to that part of a weight."""
    if name in files.shapes:
        merged = like.dtype == np.float32 or not arch.adapter_rank  # See `Linear`.
        return functools.partial(files.read, name, dtype=like.dtype, merged=merged)
    if ".adapter_" in name:
        return files.factor(name, like.shape).astype(like.dtype).__getitem__
    return np.zeros(like.shape, like.dtype).__getitem__


def _open(path: Path) -> Any:
    """Opens a safetensors file, or raises a `LamerError` if it is damaged."""
    try:
        return safetensors.safe_open(path, framework="numpy")
    except (OSError, safetensors.SafetensorError) as error:
        raise LamerError(
            f"The weight file {path.resolve()} is truncated or damaged ({first_line(error)}). "
            "Delete it, and download or copy it again."
        ) from error


def _check_headers(
    tensors: dict[str, Any], shapes: dict[str, tuple[int, ...]], folder: Path
) -> None:
    """Raises a `LamerError` unless the files hold just the weights of `shapes`, unquantized."""

    def mismatch(problem: str) -> LamerError:
        return LamerError(
            f"The weights in {folder} do not match config.json: {problem}. "
            "Take all the files from one unquantized causal language model."
        )

    for name, shape in shapes.items():
        if name not in tensors:
            raise mismatch(f"{name} is missing")
        tensor = tensors[name]
        if tuple(tensor.get_shape()) != shape:
            raise mismatch(f"{name} has shape {tuple(tensor.get_shape())}, not {shape}")
        if tensor.get_dtype() not in ("F32", "F16", "BF16"):
            raise mismatch(f"{name} has type {tensor.get_dtype()}")
    for name in sorted(tensors.keys() - shapes.keys()):
        # Some files repeat a tied embedding, or store RoPE's frequencies.
        if name != _HEAD and not name.endswith("inv_freq"):
            raise mismatch(f"the decoder has no place for {name}")
