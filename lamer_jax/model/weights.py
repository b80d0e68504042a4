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

_HEAD = "lm_head.weight"


def named_leaves(tree: Any) -> dict[str, Any]:
    """A pytree's arrays under names such as `layers.0.mlp.up_proj.weight`, in leaf order."""
    names = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        # The last part is Flax's own name for the array inside a `Param`.
        names[name.removesuffix(".value").removesuffix(".raw_value")] = leaf
    return names


def abstract_decoder(arch: Architecture, dtype: str) -> Decoder:
    """A decoder with shapes in place of weights. Frozen matrices need no more than `dtype`."""

    def build() -> Decoder:
        model = Decoder(arch, nnx.Rngs(0), dtype)
        return model.in_compute_dtype().updated(model.trained())

    return jax.eval_shape(build)


def file_name(name: str) -> str:
    """What Hugging Face files call one of the decoder's weights."""
    return name if name.startswith("lm_head") else f"model.{name}"


class WeightFiles(contextlib.ExitStack):
    """Checks every file's header against `arch`, and then reads weights or parts of them.

    An adapter among the `paths` is merged into what is read, unless that is asked for without it.
    """

    def __init__(self, arch: Architecture, paths: Sequence[Path]) -> None:
        super().__init__()
        plain = dataclasses.replace(arch, lora=None, value_head=False, adapter_rank=0)
        base = abstract_decoder(plain, "float32")
        self.shapes = {name: leaf.shape for name, leaf in named_leaves(base).items()}
        self._files: dict[str, Any] = {}
        self._adapters: list[adapter.Adapter] = []
        for path in paths:
            file = self.enter_context(_open(path))
            if path.name == adapter.WEIGHTS:
                self._adapters.append(adapter.Adapter(path.parent, file, self.shapes))
            else:
                self._files.update(dict.fromkeys(file.keys(), file))
        shapes = {file_name(name): shape for name, shape in self.shapes.items()}
        _check(self._files, shapes, paths[0].parent if paths else Path())
        if arch.tied and _HEAD in self._files and not self._head_is_the_embedding():
            raise LamerError(
                f"config.json in {paths[0].parent} ties the embeddings, but the weights hold an "
                "lm_head of their own, which transformers would use. Set tie_word_embeddings to "
                "false there."
            )

    def _head_is_the_embedding(self) -> bool:
        names = _HEAD, file_name("embed_tokens.weight")
        head, embedding = (self._files[name].get_slice(name) for name in names)
        rows = embedding.get_shape()[0]
        parts = (slice(first, min(first + 4096, rows)) for first in range(0, rows, 4096))
        return head.get_shape() == embedding.get_shape() and all(
            np.array_equal(head[part], embedding[part]) for part in parts
        )

    def read(
        self, name: str, index: Any = slice(None), dtype: Any = np.float32, merged: bool = True
    ) -> np.ndarray:
        stored = file_name(name)
        weight = self._files[stored].get_slice(stored)[index]
        for each in self._adapters if merged else ():
            weight = each.added(name, index, weight)
        weight = weight.astype(dtype, copy=False)
        if not np.isfinite(weight).all():
            raise LamerError(f"The weight {stored} holds NaN or infinity. Use undamaged files.")
        return weight

    def factor(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Returns a factor such as `layers.0.mlp.up_proj.adapter_a`, filled up with 0."""
        module, _, kind = name.rpartition(".")
        whole = np.zeros(shape, np.float32)
        for each in self._adapters:
            if f"{module}.weight" in each.factors:
                b, a = each.factors[f"{module}.weight"]
                found = a if kind == "adapter_a" else b
                if len(a) > shape[0 if kind == "adapter_a" else 1]:
                    raise LamerError(
                        f"The adapter's {module} has a larger rank than {adapter.CONFIG} gives. "
                        "Copy both files again."
                    )
                whole[: found.shape[0], : found.shape[1]] = found
        return whole

    def fingerprint(self) -> bytes:
        """The first row of every weight: enough to tell one fine-tuned model from another."""
        return b"".join(self.read(name, slice(1)).tobytes() for name in self.shapes)


def load_decoder(like: Decoder, paths: Sequence[Path]) -> Decoder:
    """Fills in the shapes of `like` from the files. A process reads only its own devices' shards.

    LoRA's matrices are not in the files, and stay as they are in `like`. A value head is 0.
    """
    default = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    with WeightFiles(like.arch, paths) as files:

        def load(name: str, leaf: Any) -> jax.Array:
            read: Callable[[Any], np.ndarray]
            if name not in files.shapes and isinstance(leaf, jax.Array):
                return leaf
            if name in files.shapes:
                merged = leaf.dtype == np.float32 or not like.arch.adapter_rank  # See `Linear`.
                read = functools.partial(files.read, name, dtype=leaf.dtype, merged=merged)
            elif ".adapter_" in name:
                read = files.factor(name, leaf.shape).astype(leaf.dtype).__getitem__
            else:
                read = np.zeros(leaf.shape, leaf.dtype).__getitem__
            array = jax.make_array_from_callback(leaf.shape, leaf.sharding or default, read)
            return array.block_until_ready()  # or copies would queue up in the host's memory

        weights = [load(name, leaf) for name, leaf in named_leaves(like).items()]
    return jax.tree.unflatten(jax.tree.structure(like), weights)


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
        if name != _HEAD and not name.endswith("inv_freq"):
            raise refuse(f"the decoder has no place for {name}")
