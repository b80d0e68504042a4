"""Finds a model's files, in a folder or on the Hugging Face hub."""

import dataclasses
from pathlib import Path

import huggingface_hub

from lamer_jax.errors import LamerError, first_line
from lamer_jax.model import adapter
from lamer_jax.model.config_json import read_json

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_CONFIGS = ["config.json", "generation_config.json"]
SMALL_FILES = [
    *_CONFIGS,
    "tokenizer*.json",
    "*.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
]


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    """The location of a model's files.

    The small files are fetched first, so that a model is checked before its weights are fetched.
    """

    name: str
    folder: Path  # of the small files: the model's own, or a run's copy of them
    revision: str | None = None  # the commit on the hub, or None for a folder
    adapter: Path | None = None  # a PEFT folder. Then `folder` is that of its base model.

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> "ModelFiles":
        """Returns the files in the folder `name` if it exists, and otherwise asks the hub."""
        located = cls._locate(name, revision)
        if not (located.folder / adapter.CONFIG).exists():
            return located
        return cls(name, located._base().folder, located.revision, located.folder)

    @classmethod
    def _locate(cls, name: str, revision: str | None) -> "ModelFiles":
        """Finds the folder of `name` itself, without following an adapter to its base model."""
        folder = Path(name).expanduser()
        if folder.is_dir():
            if revision is not None:
                raise LamerError(f"model.revision has no effect on the folder {name}. Remove it.")
            return cls(name, folder)
        if folder.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise LamerError(
                f"model.name: {name} is not a folder. Give a folder that holds config.json and "
                "the safetensors files, or a hub name such as Qwen/Qwen3-4B."
            )
        folder = _download(name, [*SMALL_FILES, INDEX, adapter.CONFIG], revision)
        return cls(name, folder, revision=folder.name)

    def _base(self) -> "ModelFiles":
        """Returns the files of this adapter's base model.

        As in transformers, a model in the same folder takes precedence.
        """
        config = adapter.read_config(self.folder)
        if (self.folder / "config.json").exists():
            return self
        name = str(config.get("base_model_name_or_path"))
        revision = config.get("revision")
        try:
            base = self._locate(name, None if Path(name).is_dir() else revision)
            if (base.folder / adapter.CONFIG).exists():
                raise LamerError("The base model is itself an adapter.")
        except LamerError as error:
            raise LamerError(
                f"{self.name} is an adapter for {name}, which cannot be used. Mend "
                f"base_model_name_or_path in its {adapter.CONFIG}. ({error})"
            ) from error
        return base

    @property
    def tokenizer(self) -> Path:
        """The tokenizer's folder. An adapter may bring its own tokenizer."""
        if self.adapter and (self.adapter / "tokenizer_config.json").exists():
            return self.adapter
        return self.folder

    def adapter_folder(self) -> Path | None:
        """Returns the PEFT folder, also if these are a run's copies of the small files."""
        folder = self.adapter or Path(self.name).expanduser()
        if self.revision and not self.adapter:
            cached = huggingface_hub.try_to_load_from_cache(
                self.name, adapter.CONFIG, revision=self.revision
            )
            folder = Path(cached).parent if isinstance(cached, str) else self.folder
        return folder if (folder / adapter.CONFIG).exists() else None

    def small(self) -> dict[str, bytes]:
        """Returns the contents of the config, tokenizer and chat template files, by name."""
        folders = dict.fromkeys(SMALL_FILES, self.tokenizer) | dict.fromkeys(_CONFIGS, self.folder)
        paths: list[Path] = []
        for pattern, folder in folders.items():
            paths.extend(folder.glob(pattern))
        return {path.name: path.read_bytes() for path in sorted(paths, key=lambda path: path.name)}

    def weights(self) -> list[Path]:
        """Returns the safetensors files, downloaded if necessary. An adapter's comes last."""
        located = self._locate(self.name, self.revision)
        base = located
        adapter_weights = []
        if (located.folder / adapter.CONFIG).exists():
            base = located._base()
            adapter_weights = located._fetch([adapter.WEIGHTS])
        names = [WEIGHTS]
        if (base.folder / INDEX).exists() and not (base.folder / WEIGHTS).exists():
            names = sorted(set(read_json(base.folder / INDEX).get("weight_map", {}).values()))
        return base._fetch(names) + adapter_weights

    def _fetch(self, names: list[str]) -> list[Path]:
        """Returns the paths of these weight files, downloaded first if the model is on the hub."""
        folder = _download(self.name, names, self.revision) if self.revision else self.folder
        for name in names:
            if not (folder / name).is_file():
                raise LamerError(
                    f"The weight file {folder / name} is missing. Download or copy it again. "
                    "Only safetensors files are read."
                )
        return [folder / name for name in names]


def _commit(name: str, revision: str | None) -> str:
    """Returns the commit that the hub serves the model's config from, as `transformers` does.

    A mirror of the hub can list a newer commit than the one whose files it has.
    """
    try:
        config = huggingface_hub.hf_hub_download(name, "config.json", revision=revision)
    except huggingface_hub.errors.EntryNotFoundError:
        config = huggingface_hub.hf_hub_download(name, adapter.CONFIG, revision=revision)
    return Path(config).parent.name


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    """Downloads the files that match `patterns` from the hub, and returns their folder."""
    try:
        commit = _commit(name, revision)
        return Path(
            huggingface_hub.snapshot_download(name, revision=commit, allow_patterns=patterns)
        )
    except Exception as error:  # The hub's client and its HTTP library raise many kinds.
        raise LamerError(
            f"model.name: {name} is not a folder, and the Hugging Face hub could not provide a "
            f"model of that name ({first_line(error)}). Check the name, model.revision and the "
            "network connection, and log in if the model is gated. You can also give a local "
            "folder."
        ) from error
