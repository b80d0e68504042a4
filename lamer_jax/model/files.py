"""Finds a model's files, in a folder or on the Hugging Face hub."""

import dataclasses
from pathlib import Path

import huggingface_hub

from lamer_jax.errors import LamerError, first_line
from lamer_jax.model.architecture import read_json

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SMALL_FILES = ["config.json", "generation_config.json", "tokenizer*.json", "*.jinja"]
SMALL_FILES += ["special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"]


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    """The small files come first, so that a model is checked before its weights are fetched."""

    name: str
    folder: Path

    @classmethod
    def find(cls, name: str) -> "ModelFiles":
        """Takes a folder if there is one of that name, and otherwise asks the hub."""
        folder = Path(name).expanduser()
        if folder.is_dir():
            return cls(name, folder)
        if folder.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise LamerError(
                f"model.name: {name} is not a folder. Give a folder that holds config.json and "
                "the safetensors files, or a hub name such as Qwen/Qwen3-4B."
            )
        return cls(name, _download(name, [*SMALL_FILES, INDEX]))

    def weights(self) -> list[Path]:
        """The safetensors files, downloaded if need be."""
        names = [WEIGHTS]
        if (self.folder / INDEX).exists() and not (self.folder / WEIGHTS).exists():
            names = sorted(set(read_json(self.folder / INDEX).get("weight_map", {}).values()))
        folder = self.folder
        if folder != Path(self.name).expanduser():
            folder = _download(self.name, names, revision=folder.name)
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
            f"({first_line(error)}). Check the name and the connection, log in if the model is "
            "gated, or give a folder."
        ) from error
