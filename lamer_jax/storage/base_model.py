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
    """The workdir's copy of them, if it has one. It is put on a disk, as it may be in a bucket."""
    if workdir is None or config.from_scratch or not (files := workdir.base_model()):
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="lamer-base-model-") as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        yield ModelFiles(config.name, Path(folder), workdir.digests().get("revision"))


def note(files: ModelFiles | None, workdir: Workdir) -> str | None:
    """If the model's folder is no longer as the run has kept it. The hub is not asked."""
    if files is None or files.revision or not (folder := Path(files.name)).is_dir():
        return None
    now, then = ModelFiles(files.name, folder).small(), files.small()
    if (then | now if (folder / adapter.CONFIG).exists() else now) == then:
        return None
    return (
        f"The config, tokenizer or chat template in {folder} has changed. The run keeps those "
        f"that it began with, in {workdir.path / 'base_model'}."
    )
