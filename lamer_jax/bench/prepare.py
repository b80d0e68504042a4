"""Writes the folder `model` that all sides of a comparison load, and describes the machine.

It runs in its own process, so that the command's process never holds the device or the weights.
It reads `options.json`, and writes `figures.json`.
"""

import dataclasses
import json
import sys
from pathlib import Path

import jax
import safetensors

from lamer_jax.algorithm.models import known_shapes
from lamer_jax.bench.machine import describe_machine
from lamer_jax.bench.random_folder import write_random_model
from lamer_jax.bench.short_model import write_first_layers
from lamer_jax.bench.workload import MODELS
from lamer_jax.config.learning import MAX_LAYERS
from lamer_jax.errors import LamerError


def main(model: str, layers: int | None) -> None:
    """Writes the first `layers` of a model. A name in `MODELS` gets random weights."""
    if model in MODELS:
        arch = known_shapes()[MODELS[model]]
        layers = layers or arch.layers
        write_random_model(dataclasses.replace(arch, layers=layers), Path("model"))
    else:
        layers = write_first_layers(model, layers or MAX_LAYERS, Path("model"))
    device = jax.local_devices()[0]
    machine = describe_machine(device, "jaxlib")
    figures = {"layers": layers, "platform": device.platform, "machine": machine}
    Path("figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    try:
        main(**json.loads(Path("options.json").read_text()))
    except LamerError as error:
        sys.exit(f"error: {error}")
    except (OSError, safetensors.SafetensorError) as error:
        sys.exit(
            f"error: Cannot write the model ({error}). Set TMPDIR to a folder with enough free "
            "space."
        )
    except KeyboardInterrupt:  # The parent process reports the interruption.
        sys.exit(130)
