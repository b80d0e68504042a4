"""A dataset with a grader."""

import json
from collections.abc import Mapping
from typing import Any, cast

from envs_jax.host import Dataset
from lamer_jax.errors import LamerError
from lamer_jax.tasks import plugins
from lamer_jax.tasks.host import HostEnvironment


class DatasetEnvironment(HostEnvironment):
    def digests(self) -> dict[str, str]:
        return super().digests() | plugins.function_digests({"env.grader": self.config.grader})

    def check_data(self, prompt: Any) -> None:
        if self.config.workers and str(self.config.grader).startswith("__main__:"):
            raise LamerError(
                f"Worker processes cannot import {self.config.grader}. Move the function to a "
                "module, or set env.workers to 0."
            )
        super().check_data(prompt)

    def notes(self) -> list[str]:
        found, split = super().notes(), self.style.split
        if split != "all" and (shared := cast(Dataset, self.text.env).shared_questions(split)):
            found.append(f"{shared:,} {split} rows ask a question that a training row asks too.")
        return found

    def own_task(self, start: Any) -> Any:
        """Also a row of one's own, as a mapping or as JSON."""
        try:
            if isinstance(start, Mapping):
                return json.loads(json.dumps(dict(start)))
            if isinstance(start, str) and start.lstrip().startswith("{"):
                return json.loads(start)
        except (TypeError, ValueError) as error:
            raise LamerError(f"This row is no JSON object: {error}. Mend it.") from None
        return super().own_task(str(start))
