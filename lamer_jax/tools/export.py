"""`lamer export`: a checkpoint as a Hugging Face folder."""

import contextlib
import dataclasses
import functools
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from lamer_jax.algorithm.environments import open_members
from lamer_jax.algorithm.models import ModelSource, find_model
from lamer_jax.config import trust
from lamer_jax.config.loading import check_trust
from lamer_jax.errors import LamerError, first_line
from lamer_jax.model import adapter as peft
from lamer_jax.model.config_json import describe, has_vision, read_json, read_text_config
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.files import INDEX, WEIGHTS
from lamer_jax.model.names import beside_vision, factor_name, file_name
from lamer_jax.model.weights import WeightFiles, abstract_decoder, named_leaves
from lamer_jax.storage import base_model, digests, store
from lamer_jax.storage.checkpoints import Checkpoints
from lamer_jax.storage.workdir import Workdir
from lamer_jax.text.vocabulary import symbol_tokenizer

_FILE_BYTES = 2**31  # weights are read and written about this much at a time
_DTYPES = ("float32", "bfloat16")
_Read = Callable[[list[str]], dict[str, np.ndarray]]  # reads a checkpoint's weights by name


def export(
    workdir: str | os.PathLike,
    out: str | os.PathLike,
    step: int | str | None = None,
    dtype: str = "float32",
    adapter: bool = False,
    trust_remote_code: bool = False,
) -> int:
    """Exports a checkpoint to the new folder `out`, and returns the checkpoint's step.

    `step` is a step number or "best", and defaults to the latest checkpoint. LoRA factors are
    merged into the weights. With `adapter=True`, they are written as a PEFT adapter instead.

    The `dtype` "bfloat16" halves the size, but rounds away much of what a small learning rate has
    changed.

    Exporting a model from scratch runs the code of its environment. For `trust_remote_code`, see
    `evaluate`.
    """
    if dtype not in _DTYPES:
        raise LamerError(f"The dtype {dtype!r} cannot be exported. Use {' or '.join(_DTYPES)}.")
    if "://" in str(out):
        raise LamerError(
            f"{out} is a URL. Export to a folder on a disk, and then copy that folder."
        )
    folder = Path(out).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise LamerError(f"{out} exists already. Give a new or empty folder.")
    run = Workdir(workdir)
    config = run.config()
    if config.model.from_scratch:
        check_trust(config, run.absolute, (), trust_remote_code, trust.OF_TASKS)
    with contextlib.ExitStack() as stack:
        files = stack.enter_context(base_model.kept(run, config.model))
        members = open_members(config) if config.model.from_scratch else ()
        source = find_model(config, members, files=files)
        digests.check_model(run.changed(source.digests()), config.model, run.path)
        checkpoints = stack.enter_context(Checkpoints(run.checkpoints))
        step = store.choose(run, checkpoints, step)
        like = abstract_decoder(dataclasses.replace(source.arch, value_head=False), "float32")
        checkpoints.check_shapes(step, like.trained())
        read = functools.partial(checkpoints.read, step, like.trained())
        if adapter:
            _check_adapter(source, run)
        partial = stack.enter_context(_whole_or_nothing(folder))
        write = _write_adapter if adapter else _write_model
        write(source, like, read, dtype, partial)
    return step


def _write_model(source: ModelSource, like: Decoder, read: _Read, dtype: str, folder: Path) -> None:
    """Writes the weights with any LoRA factors merged in, the config and the tokenizer."""
    groups = _groups(named_leaves(like))
    is_sharded = len(groups) > 1
    index: dict[str, Any] = {"metadata": {"total_size": 0}, "weight_map": {}}
    with source.open_weights() if source.arch.lora else contextlib.nullcontext() as base:
        for number, names in enumerate(groups, 1):
            file = f"model-{number:05d}-of-{len(groups):05d}.safetensors" if is_sharded else WEIGHTS
            weights = {
                file_name(name): np.ascontiguousarray(weight, jnp.dtype(dtype))
                for name, weight in _merged(source, base, read(names), names)
            }
            _save(weights, folder / file)
            index["metadata"]["total_size"] += sum(w.nbytes for w in weights.values())
            index["weight_map"] |= dict.fromkeys(weights, file)
            del weights  # Free this file's weights before the next are read.
    if is_sharded:
        _write_json(folder / INDEX, index)
    _describe(source, folder, dtype)


def _check_adapter(source: ModelSource, run: Workdir) -> None:
    """Raises an error unless the run can be exported as a PEFT adapter."""
    if source.files is None or source.arch.lora is None:
        raise LamerError(f"{run.path} was trained without LoRA. Export it without --adapter.")
    if source.files.weights()[-1].name == peft.WEIGHTS:
        raise LamerError(
            f"{run.path} was trained on top of another adapter, and PEFT would load the new LoRA "
            "factors without that adapter. Export it without --adapter."
        )


def _write_adapter(
    source: ModelSource, like: Decoder, read: _Read, dtype: str, folder: Path
) -> None:
    """Writes the LoRA factors, PEFT's config and the tokenizer."""
    files, lora = source.files, source.arch.lora
    assert files and lora
    factors = read(list(named_leaves(like.trained())))
    weights = {
        factor_name(name): np.ascontiguousarray(factor, jnp.dtype(dtype))
        for name, factor in factors.items()
    }
    if has_vision(files.folder):
        # The base can be loaded with or without its vision model, and the names differ. PEFT skips
        # factors whose names do not fit, so with only one set a user might get the base model.
        weights |= {beside_vision(name): factor for name, factor in weights.items()}
    _save(weights, folder / peft.WEIGHTS)
    _write_json(folder / peft.CONFIG, peft.describe(lora, factors, files.name, files.revision))
    _copy_tokenizer(source, folder)


def _copy_tokenizer(source: ModelSource, folder: Path) -> None:
    """Copies a pretrained model's small files, except for `config.json`.

    An adapter must not have that file, or `transformers` would look for its base model there.
    """
    assert source.files is not None
    for name, content in source.files.small().items():
        if name != "config.json":
            (folder / name).write_bytes(content)
    if has_vision(source.files.folder):
        # transformers corrects the tokenizer's class by the model's type, which an export lacks.
        path = folder / "tokenizer_config.json"
        named = {"tokenizer_class": type(source.vocabulary.tokenizer).__name__}
        _write_json(path, read_json(path) | named if path.exists() else named)


def _groups(weights: dict[str, Any]) -> list[list[str]]:
    """Returns the weights' names for each file. A matrix and its LoRA factors stay together."""
    groups: list[list[str]] = []
    used = _FILE_BYTES  # The first weight opens a file.
    previous_module = None
    for name, weight in weights.items():
        module = name.rpartition(".")[0]
        if used >= _FILE_BYTES and module != previous_module:
            groups.append([])
            used = 0
        groups[-1].append(name)
        used += 4 * weight.size
        previous_module = module
    return groups


def _merged(
    source: ModelSource, base: WeightFiles | None, trained: dict[str, np.ndarray], names: list[str]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the trained weights by name, or under LoRA the base's with the factors merged in."""
    if base is None or source.arch.lora is None:
        yield from trained.items()
        return
    for name in names:
        if name not in base.shapes:  # LoRA's factors are not written by themselves.
            continue
        weight = base.read(name)
        module, _, kind = name.rpartition(".")
        if kind == "weight" and f"{module}.lora_a" in trained:
            change = trained[f"{module}.lora_b"] @ trained[f"{module}.lora_a"]
            weight = weight + np.float32(source.arch.lora.scale) * change
        yield name, weight


def _describe(source: ModelSource, folder: Path, dtype: str) -> None:
    """Writes the config and the tokenizer."""
    if source.files is None:
        config = _describe_scratch(source, folder)
    else:
        _copy_tokenizer(source, folder)
        config = read_text_config(source.files.folder)
    # transformers loads weights in the dtype that the config names, under either key.
    _write_json(folder / "config.json", config | {"dtype": dtype, "torch_dtype": dtype})


def _describe_scratch(source: ModelSource, folder: Path) -> dict[str, Any]:
    """Writes the tokenizer of a model from scratch, and returns its config.

    Such a model has a token for each of its game's symbols.
    """
    tokenizer = symbol_tokenizer(source.vocabulary)
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    _write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    return describe(source.arch) | {"bos_token_id": None, "eos_token_id": None}


@contextlib.contextmanager
def _whole_or_nothing(folder: Path) -> Iterator[Path]:
    """Yields a temporary folder, which becomes `folder` only if the block raises no error."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as private:
        partial = Path(private, "model")  # unlike its parent, with the usual permissions
        partial.mkdir()
        yield partial
        partial.replace(folder)


def _save(weights: dict[str, np.ndarray], path: Path) -> None:
    """Writes a safetensors file with the usual permissions, or raises an `OSError`."""
    try:
        safetensors.numpy.save_file(weights, path, {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(first_line(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # The library lets only the owner read.


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
