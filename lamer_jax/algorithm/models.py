"""From a config to its model: the shape, the vocabulary and the first weights."""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import jax

from lamer_jax.algorithm.environments import Member
from lamer_jax.config import Config
from lamer_jax.errors import LamerError
from lamer_jax.model import adapter
from lamer_jax.model.architecture import Architecture, LinearShape, Lora, as_qwen3_5
from lamer_jax.model.config_json import read_architecture, read_end_tokens
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.files import ModelFiles
from lamer_jax.model.random_weights import random_weights
from lamer_jax.model.weights import WeightFiles, load_decoder, load_when_run
from lamer_jax.text.symbols import all_texts, stand_in_vocabulary
from lamer_jax.text.vocabulary import (
    Vocabulary,
    bytes_and_words,
    pretrained,
    symbol_tokenizer,
    symbolic,
)

_SHAPES = Path(__file__).parent / "shapes.json"


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """Everything that is known about a model before its weights are read."""

    arch: Architecture
    vocabulary: Vocabulary
    files: ModelFiles | None = None
    can_measure: bool = True  # whether the vocabulary spells all that an environment can show

    def vocabulary_identity(self) -> Hashable:
        """Returns a value that is equal for vocabularies which encode and decode alike."""
        words = self.vocabulary
        files = None if self.files is None else tuple(sorted(self.files.small().items()))
        return words.spellings, words.before, words.after, words.end, words.thought_end, files

    def tokenizer(self) -> Any:
        """Returns a tokenizer of `transformers` that has the vocabulary's ids."""
        if self.vocabulary.tokenizer is not None:
            return self.vocabulary.tokenizer
        import transformers

        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=symbol_tokenizer(self.vocabulary)
        )

    def digests(self) -> dict[str, str]:
        """Returns the digests of what the model is beyond its config. See `digests.MEANINGS`."""
        files = self.files
        if files is None:
            return {"vocabulary": hashlib.sha256(b"\0".join(self.vocabulary.spellings)).hexdigest()}
        digests = {"tokenizer": hashlib.sha256(repr(files.small()).encode()).hexdigest()}
        if files.revision:
            digests["revision"] = files.revision
        if self.arch.lora is not None:
            digests["base"] = self._weights_digest()
        # On the hub the revision names the weights, though not those beneath an adapter.
        elif files.adapter or files.folder == Path(files.name).expanduser():
            with contextlib.suppress(LamerError):  # A run with a checkpoint needs them no more.
                digests["weights"] = self._weights_digest()
        return digests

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
        """Opens the weight files of a pretrained model."""
        assert self.files is not None
        return WeightFiles(self.arch, self.files.weights())

    def initial(self, like: Decoder, key: jax.Array) -> Decoder:
        """Returns the first weights, placed like `like`.

        They come from the model's files. Those that the files lack are drawn at random with `key`.
        """
        load = load_when_run if isinstance(key, jax.core.Tracer) else load_decoder
        if self.files is not None and self.arch.lora is None:
            return load(like, self.files.weights())
        model = like.updated(random_weights(like, key))
        return model if self.files is None else load(model, self.files.weights())


def known_shapes() -> dict[str, Architecture]:
    """Returns the architectures of the models that `shape_only` needs no hub for, by name."""
    shapes = {}
    for name, fields in json.loads(_SHAPES.read_bytes()).items():
        linear = fields.pop("linear", None)
        arch = Architecture(**fields)
        shapes[name] = as_qwen3_5(arch, LinearShape(**linear)) if linear else arch
    return shapes


def find_model(
    config: Config,
    members: Sequence[Member],
    shape_only: bool = False,
    files: ModelFiles | None = None,
) -> ModelSource:
    """Returns the architecture, vocabulary and files of a config's model.

    With `shape_only` a preset's model needs no hub, and has no weights. `files` are those that a
    run has kept, which then stand in for the ones of `model.name`.
    """
    model = config.model
    shapes = known_shapes()
    if model.from_scratch:
        vocabulary = symbolic(_texts(members))
        return ModelSource(_scratch_architecture(config, len(vocabulary.spellings)), vocabulary)
    if shape_only and model.name in shapes and not os.path.isdir(model.name):
        arch = shapes[model.name]
        files = None
        vocabulary = stand_in_vocabulary(_texts(members), arch.vocab)
        vocabulary = dataclasses.replace(vocabulary, thought_end=0 if model.thinking else None)
    else:
        files = files or ModelFiles.find(model.name, model.revision)
        arch = read_architecture(files.folder)
        end = read_end_tokens(files.folder)
        vocabulary = pretrained(files.tokenizer, arch.vocab, end, model.thinking)
    arch = dataclasses.replace(arch, value_head=config.credit.estimator == "ppo")
    rank = model.lora.rank
    if rank:
        arch = dataclasses.replace(arch, lora=Lora(rank, model.lora.alpha / rank))
    return ModelSource(arch, vocabulary, files, can_measure=files is not None)


def stand_in_model(config: Config, members: Sequence[Member]) -> ModelSource:
    """Returns a model that is never run, for a player that needs only prompts and replies."""
    vocabulary = bytes_and_words(_texts(members))
    return ModelSource(_scratch_architecture(config, len(vocabulary.spellings)), vocabulary)


def _texts(members: Sequence[Member]) -> list[str]:
    """Returns the environments' texts and system prompts, from which a vocabulary is made."""
    texts = []
    for member in members:
        config = member.config
        texts += all_texts(member.game.symbols(), member.game.text.wording, member.game.trial_rules)
        if config.prompt.system:
            texts.append(config.prompt.system.strip())
    return texts


def _scratch_architecture(config: Config, vocab: int) -> Architecture:
    shape = config.model.scratch
    arch = Architecture(
        vocab=vocab,
        width=shape.width,
        layers=shape.layers,
        heads=shape.heads,
        kv_heads=shape.heads,
        head_size=shape.width // shape.heads,
        mlp=shape.mlp,
        value_head=config.credit.estimator == "ppo",
    )
    if shape.family == "llama":
        return arch
    linear = LinearShape(shape.heads, shape.heads, arch.head_size, arch.head_size)
    return as_qwen3_5(arch, linear, period=min(shape.layers, 4))
