"""Times the same training steps on our trainer and on its peers."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lamer_jax.bench import sides, train_cases
from lamer_jax.config import Config
from lamer_jax.config.files import to_yaml
from lamer_jax.errors import LamerError

OURS = "lamer-jax"
RATIOS = ("step_seconds", "first_step_seconds", "two_steps_seconds", "peak_bytes")
_CPU_MICROBATCH = 512  # tokens; the fastest that was found for TRL
_ACCELERATOR_MICROBATCH = 4096


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The settings of a comparison. Those that are None are chosen for the device."""

    model: str
    layers: int | None
    cases: list[str]
    peers: list[str]
    size: str | None
    steps: int
    overrides: dict[str, Any]
    peer_microbatch: int | None
    tunix_python: str | None

    def run(self, folder: Path) -> Iterator[dict[str, Any]]:
        """Works in `folder`, and yields the figures of each case as soon as it has ended."""
        options = {"model": self.model, "layers": self.layers}
        (folder / "options.json").write_text(json.dumps(options))
        sides.run(f"Preparing {self.model}", "prepare", folder, online=True)
        setting = json.loads((folder / "figures.json").read_text())
        on_cpu = setting["platform"] == "cpu"
        size = self.size or ("small" if on_cpu else "large")
        settings = {
            "model.name": str(folder / "model"),
            "model.dtype": "float32" if on_cpu and not _cpu_has_bfloat16() else "bfloat16",
            "train.steps": self.steps,
        }
        train_cases.write_questions(folder)
        for case in self.cases:
            config = train_cases.case_config(case, size, settings | self.overrides, folder)
            (folder / case).mkdir()
            figures, failures = self._time_case(case, config, setting["platform"], folder / case)
            yield setting | {
                "case": case,
                "size": size,
                "model": self.model,
                "dtype": config.model.dtype,
                "lora_rank": config.model.lora.rank,
                "trials": config.train.trials,
                "overrides": train_cases.applied(case, self.overrides),
                "sides": figures,
                "failures": failures,
            }

    def _time_case(
        self, case: str, config: Config, platform: str, folder: Path
    ) -> tuple[dict[str, sides.Figures], list[str]]:
        """Returns each side's figures, and an error message for each peer that has none.

        A peer's `ratios` are its figures over ours.
        """
        (folder / "config.yaml").write_text(to_yaml(config), encoding="utf-8")
        ours = sides.measure(f"Timing {OURS} on {case}", "our_side", folder)
        figures, failures = {OURS: ours}, []
        usual_microbatch = _CPU_MICROBATCH if platform == "cpu" else _ACCELERATOR_MICROBATCH
        options = {
            "model": config.model.name,
            "platform": platform,
            "dtype": config.model.dtype,
            "lora_rank": config.model.lora.rank,
            "lora_alpha": config.model.lora.alpha,
            "learning_rate": config.optim.learning_rate,
            "updates": config.train.trials // config.train.minibatch_trials,
            "remat": config.train.remat is True,
            "microbatch_tokens": self.peer_microbatch or usual_microbatch,
        }
        for peer in self.peers:
            if peer == "trl-chat" and case == "questions" and "trl" in self.peers:
                continue  # With a single turn, the two are the same.
            (folder / "options.json").write_text(json.dumps(options | {"peer": peer}))
            task = f"Timing {peer} on {case}"
            try:
                if peer == "tunix":
                    python = self.tunix_python or sys.executable
                    theirs = sides.measure(task, "tunix_side", folder, python)
                else:
                    theirs = sides.measure(task, "trl_side", folder)
                sides.check_same_work(ours, theirs, peer, same_prompts=peer != "trl-chat")
            except LamerError as error:
                failures.append(str(error))
                continue
            figures[peer] = theirs | {"ratios": {key: theirs[key] / ours[key] for key in RATIOS}}
        return figures, failures


def _cpu_has_bfloat16() -> bool:
    """Returns whether the CPU has instructions for bfloat16, such as `avx512_bf16`."""
    with contextlib.suppress(OSError):
        return "bf16" in Path("/proc/cpuinfo").read_text()
    return False
