"""A run goes on with the tokenizer, chat template and hub commit that it began with."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from lamer_jax.config import ModelConfig
from lamer_jax.model import adapter
from lamer_jax.model.files import ModelFiles
from lamer_jax.storage.workdir import Workdir


@contextlib.contextmanager
def kept(workdir: Workdir | None, config: ModelConfig) -> Iterator[ModelFiles | None]:
    """Yields the workdir's copy of the model's config and tokenizer, or None if it has none.

    The copy is put in a temporary folder on a disk, because the workdir may be in a bucket.
    """
    if workdir is None or config.from_scratch:
        yield None
        return
    files = workdir.base_model()
    if not files:
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="lamer-base-model-") as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        yield ModelFiles(config.name, Path(folder), workdir.digests().get("revision"))


def note(files: ModelFiles | None, workdir: Workdir) -> str | None:
    """Returns a note if the model's local folder differs from the run's copy, `files`.

    The hub is not asked.
    """
    if files is None or files.revision:
        return None
    folder = Path(files.name)
    if not folder.is_dir():
        return None
    current = ModelFiles(files.name, folder).small()
    original = files.small()
    if (folder / adapter.CONFIG).exists():
        current = original | current  # An adapter's folder may lack its base model's files.
    if current == original:
        return None
    return (
        f"The config, tokenizer or chat template in {folder} has changed. The run keeps using the "
        f"original files, which are stored in {workdir.path / 'base_model'}."
    )
