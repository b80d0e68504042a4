"""A copy of a pretrained model with only its first layers, so that a benchmark ends sooner."""

import json
import re
import shutil
from pathlib import Path

import ml_dtypes  # noqa: F401  (NumPy gets bfloat16 from it.)
import safetensors.numpy

from lamer_jax.errors import LamerError, first_line
from lamer_jax.model.config_json import read_architecture, read_json
from lamer_jax.model.files import SMALL_FILES, WEIGHTS, ModelFiles


def write_first_layers(name: str, layers: int, out: Path) -> int:
    """Writes the model `name`, cut to its first `layers`, as the Hugging Face folder `out`.

    Returns the number of layers written, as `Architecture.shortened` chooses it.
    """
    files = ModelFiles.find(name)
    if files.adapter:
        raise LamerError(
            f"{name} is an adapter, which cannot be benchmarked. Give its base model instead."
        )
    layers = read_architecture(files.folder).shortened(layers).layers
    out.mkdir()
    for pattern in SMALL_FILES:
        for path in files.folder.glob(pattern):
            shutil.copyfile(path, out / path.name)
    config = read_json(out / "config.json")
    text_config = config.get("text_config", config)
    text_config["num_hidden_layers"] = layers
    if text_config.get("layer_types"):
        text_config["layer_types"] = text_config["layer_types"][:layers]
    (out / "config.json").write_text(json.dumps(config))

    kept = {}
    for path in files.weights():
        try:
            with safetensors.safe_open(path, "numpy") as stored:
                for key in list(stored.keys()):
                    layer = re.search(r"layers\.(\d+)\.", key)
                    if layer is None or int(layer[1]) < layers:
                        kept[key] = stored.get_tensor(key)
        except safetensors.SafetensorError as error:
            raise LamerError(
                f"Cannot read {path} ({first_line(error)}). Download or copy it again."
            ) from error
    safetensors.numpy.save_file(kept, out / WEIGHTS, {"format": "pt"})
    return layers
