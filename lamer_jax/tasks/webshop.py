"""WebShop, on its files or on a synthetic catalogue."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Any, cast

from envs_jax.host.webshop import WebShop, index, write_catalogue
from lamer_jax.config import PromptConfig
from lamer_jax.errors import LamerError
from lamer_jax.tasks.host import HostEnvironment


class WebShopEnvironment(HostEnvironment):
    def arguments(self) -> dict[str, Any]:
        arguments = super().arguments() | {"terse": self.style.symbolic}
        if self.config.products:
            arguments["data"] = str(_synthetic_catalogue(self.config.products))
        return arguments

    def check_data(self, prompt: PromptConfig) -> None:
        if not (self.config.data or self.config.products):
            raise LamerError(
                "WebShop needs its files: set env.data to their folder. docs/webshop.md says where "
                "to get them. Or try webshop_tiny, which makes up a catalogue."
            )
        super().check_data(prompt)

    def notes(self) -> list[str]:
        size, kind = len(cast(WebShop, self.text.env).catalogue), bool(self.config.products)
        return [f"{super().notes()[0][:-1]}, from {size:,} {'synthetic ' * kind}products."]


def _synthetic_catalogue(products: int) -> Path:
    folder = index.default_cache() / f"synthetic-{products}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            write_catalogue(written := Path(scratch, "new"), products)
            with contextlib.suppress(OSError):  # Another process has been quicker.
                os.rename(written, folder)
    return folder
