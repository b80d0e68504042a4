"""WebShop, on its files or on a synthetic catalogue."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Any, cast

from envs_jax.host.webshop import WebShop, index, write_catalogue
from lamer_jax.config import PromptConfig
from lamer_jax.config.env import WebShopConfig
from lamer_jax.errors import LamerError
from lamer_jax.tasks.host import HostEnvironment


class WebShopEnvironment(HostEnvironment):
    """WebShop, with a synthetic catalogue if `env.products` is set, or else that of `env.data`."""

    config: WebShopConfig

    def arguments(self) -> dict[str, Any]:
        arguments = super().arguments() | {"terse": self.style.phrasing.symbolic}
        if self.config.products:
            arguments["data"] = str(_synthetic_catalogue(self.config.products))
        return arguments

    def check_data(self, prompt: PromptConfig) -> None:
        if not (self.config.data or self.config.products):
            raise LamerError(
                "WebShop needs its files: set env.data to their folder. docs/webshop.md says where "
                "to get them. To try WebShop without them, use the preset webshop_tiny, which "
                "generates a small catalogue."
            )
        super().check_data(prompt)

    def notes(self) -> list[str]:
        size = len(cast(WebShop, self.text.env).catalogue)
        kind = "synthetic products" if self.config.products else "products"
        task_counts = super().notes()[0].removesuffix(".")
        return [f"{task_counts}, from {size:,} {kind}."]


def _synthetic_catalogue(products: int) -> Path:
    """Returns the cache's folder with a catalogue of that size, and writes it if need be."""
    folder = index.default_cache() / f"synthetic-{products}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            new_folder = Path(scratch, "new")
            write_catalogue(new_folder, products)
            with contextlib.suppress(OSError):  # Another process has been faster.
                os.rename(new_folder, folder)
    return folder
