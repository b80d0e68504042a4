"""Finds a model's files, in a folder or on the Hugging Face hub."""

import dataclasses
from pathlib import Path

import huggingface_hub

from lamer_jax.errors import LamerError, first_line
from lamer_jax.model.architecture import read_json

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_ADAPTER = "adapter_config.json"
SMALL_FILES = ["config.json", "generation_config.json", "tokenizer*.json", "*.jinja"]
SMALL_FILES += ["special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"]


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    """The small files come first, so that a model is checked before its weights are fetched."""

    name: str
    folder: Path  # of the small files: the model's own, or a run's copy of them
    revision: str | None = None  # the commit on the hub, or None for a folder

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> "ModelFiles":
        """Takes a folder if there is one of that name, and otherwise asks the hub."""
        folder = Path(name).expanduser()
        if folder.is_dir():
            if revision is not None:
                raise LamerError(f"model.revision has no effect on the folder {name}. Remove it.")
            found = cls(name, folder)
        elif folder.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise LamerError(
                f"model.name: {name} is not a folder. Give a folder that holds config.json and "
                "the safetensors files, or a hub name such as Qwen/Qwen3-4B."
            )
        else:
            folder = _download(name, [*SMALL_FILES, INDEX, _ADAPTER], revision)
            found = cls(name, folder, revision=folder.name)
        if (folder / _ADAPTER).exists():
            raise LamerError(
                f"{name} holds an adapter, which transformers would add to the weights. Merge it "
                f"into them, or remove {_ADAPTER}."
            )
        return found

    def small(self) -> dict[str, bytes]:
        """The config, the tokenizer and the chat template, by file name."""
        paths = sorted(path for pattern in SMALL_FILES for path in self.folder.glob(pattern))
        return {path.name: path.read_bytes() for path in paths}

    def weights(self) -> list[Path]:
        """The safetensors files, downloaded if need be."""
        folder, names = ModelFiles.find(self.name, self.revision).folder, [WEIGHTS]
        if (folder / INDEX).exists() and not (folder / WEIGHTS).exists():
            names = sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
        if self.revision is not None:
            folder = _download(self.name, names, self.revision)
        for name in names:
            if not (folder / name).is_file():
                raise LamerError(
                    f"The weight file {folder / name} is missing. Download or copy it again. "
                    "Only safetensors files are read."
                )
        return [folder / name for name in names]


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns)
        )
    except Exception as error:  # The hub's client and its HTTP library raise many kinds.
        raise LamerError(
            f"model.name: {name} is not a folder, and the Hugging Face hub did not give it "
            f"({first_line(error)}). Check the name, any model.revision and the connection, log "
            "in if the model is gated, or give a folder."
        ) from error
