"""From a config to its model: the shape, the vocabulary and the first weights."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from lamer_jax.config import Config
from lamer_jax.errors import LamerError
from lamer_jax.experiment.environments import Member
from lamer_jax.model import adapter
from lamer_jax.model.architecture import Architecture, Lora, read_architecture, read_end_tokens
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.files import ModelFiles
from lamer_jax.model.weights import WeightFiles, load_decoder
from lamer_jax.text.symbols import all_texts, stand_in_vocabulary
from lamer_jax.text.vocabulary import Vocabulary, pretrained, symbolic

_SHAPES = Path(__file__).parent / "shapes.json"


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """All about a model that is known before its weights are read."""

    arch: Architecture
    vocabulary: Vocabulary
    files: ModelFiles | None = None

    def digests(self) -> dict[str, str]:
        """Of what the model is beyond its config. See `digests.MEANINGS`."""
        if (files := self.files) is None:
            return {"vocabulary": hashlib.sha256(b"\0".join(self.vocabulary.spellings)).hexdigest()}
        found = {"tokenizer": hashlib.sha256(repr(files.small()).encode()).hexdigest()}
        found |= {"revision": files.revision} if files.revision else {}
        if self.arch.lora is not None:
            found["base"] = self._weights_digest()
        # On the hub the revision names the weights, though not those beneath an adapter.
        elif files.adapter or files.folder == Path(files.name).expanduser():
            with contextlib.suppress(LamerError):  # A run with a checkpoint needs them no more.
                found["weights"] = self._weights_digest()
        return found

    def with_adapter_apart(self) -> "ModelSource":
        """Returns the model with room for its adapter's factors, if it is a PEFT folder."""
        folder = self.files.adapter_folder() if self.files else None
        if folder is None:
            return self
        arch = dataclasses.replace(self.arch, adapter_rank=adapter.largest_rank(folder))
        return dataclasses.replace(self, arch=arch)

    def _weights_digest(self) -> str:
        with self.open_weights() as weights:
            return hashlib.sha256(weights.fingerprint()).hexdigest()

    def open_weights(self) -> WeightFiles:
        assert self.files is not None
        return WeightFiles(self.arch, self.files.weights())

    def initial(self, like: Decoder, key: jax.Array) -> Decoder:
        """Weights placed like `like`: from the files, and random where those have none."""
        if self.files is not None and self.arch.lora is None:
            return load_decoder(like, self.files.weights())
        placed, tree = jax.tree.flatten(jax.tree.map(lambda x: x.sharding, like.trained()))
        draw = _random_weights(self.arch, like.dtype, tree, tuple(placed))
        model = like.updated(draw(key))
        if self.files is None:
            return model
        draw.clear_cache()  # For a deep model, its code takes hundreds of megabytes.
        return load_decoder(model, self.files.weights())


@functools.lru_cache(1)
def _random_weights(arch: Architecture, dtype: Any, tree: Any, placed: tuple) -> Any:
    def draw(key: jax.Array) -> Decoder:
        return Decoder(arch, nnx.Rngs(key), dtype).trained()

    return jax.jit(draw, out_shardings=jax.tree.unflatten(tree, placed))


def known_shapes() -> dict[str, Architecture]:
    """Of the models that `shape_only` needs no hub for, by name."""
    return {name: Architecture(**each) for name, each in json.loads(_SHAPES.read_bytes()).items()}


def find_model(
    config: Config,
    members: Sequence[Member],
    shape_only: bool = False,
    files: ModelFiles | None = None,
) -> ModelSource:
    """With `shape_only` a preset's model needs no hub, and has no weights.

    `files` are those that a run has kept, which then stand in for the ones of `model.name`.
    """
    model, shapes = config.model, known_shapes()
    if model.from_scratch:
        vocabulary = symbolic(_texts(members))
        return ModelSource(_scratch_architecture(config, len(vocabulary.spellings)), vocabulary)
    if shape_only and model.name in shapes and not os.path.isdir(model.name):
        arch, files = shapes[model.name], None
        vocabulary = stand_in_vocabulary(_texts(members), arch.vocab)
        vocabulary = dataclasses.replace(vocabulary, thought_end=0 if model.thinking else None)
    else:
        files = files or ModelFiles.find(model.name, model.revision)
        arch = read_architecture(files.folder)
        end = read_end_tokens(files.folder)
        vocabulary = pretrained(files.tokenizer, arch.vocab, end, model.thinking)
    arch = dataclasses.replace(arch, value_head=config.credit.estimator == "ppo")
    if rank := model.lora.rank:
        arch = dataclasses.replace(arch, lora=Lora(rank, model.lora.alpha / rank))
    return ModelSource(arch, vocabulary, files)


def _texts(members: Sequence[Member]) -> list[str]:
    texts = []
    for _, config, environment, *_ in members:
        texts += all_texts(environment.symbols(), environment.text.wording, config.trial)
        texts += [config.prompt.system.strip()] if config.prompt.system else []
    return texts


def _scratch_architecture(config: Config, vocab: int) -> Architecture:
    shape = config.model.scratch
    return Architecture(
        vocab=vocab,
        width=shape.width,
        layers=shape.layers,
        heads=shape.heads,
        kv_heads=shape.heads,
        head_size=shape.width // shape.heads,
        mlp=shape.mlp,
        value_head=config.credit.estimator == "ppo",
    )
