"""Adapters whose change to the weights is small or zero. These tests need no `peft`."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from lamer_jax import LamerError
from lamer_jax.algorithm.build import assemble
from lamer_jax.model.weights import named_leaves
from tests.helpers.algorithms import (
    first_params,
)
from tests.helpers.small_model import HEAD, WIDTH, english_config


def write_adapter(folder, base, size, alpha=2):
    rng, module = np.random.default_rng(0), "base_model.model.model.layers.0.self_attn.v_proj"
    a, b = rng.normal(size=(2, WIDTH)), size * rng.normal(size=(2 * HEAD, 2))
    tensors = {f"{module}.lora_{x}.weight": w.astype(np.float32) for x, w in (("A", a), ("B", b))}
    about = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 2, "lora_alpha": alpha}
    (folder / "adapter_config.json").write_text(json.dumps(about))
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    return b @ a


@pytest.mark.parametrize(("size", "alpha"), [(0, 2), (1, 0)])
def test_an_adapter_that_changes_nothing_is_refused(small_folder, tmp_path, size, alpha):
    write_adapter(tmp_path, small_folder, size, alpha)
    with pytest.raises(LamerError, match="changes nothing"):
        first_params(assemble(english_config(tmp_path)))


@pytest.mark.parametrize("rank", [0, 2])
def test_bfloat16_does_not_round_a_small_adapter_away(small_folder, tmp_path, rank):
    """The input is one for which the base model's matrix gives exactly 0."""
    base = shutil.copytree(small_folder, tmp_path / "base")
    weights = safetensors.numpy.load_file(base / "model.safetensors")
    weights["model.layers.0.self_attn.v_proj.weight"][:] = 1
    safetensors.numpy.save_file(weights, base / "model.safetensors")
    change = write_adapter(tmp_path, base, 1e-4)
    config = english_config(tmp_path, {"model.dtype": "bfloat16", "model.lora.rank": rank})
    model, x = first_params(assemble(config)), np.resize([1, -1], (1, WIDTH))
    for each in (model, model.for_sampling()):
        found = each.layers[0].self_attn.v_proj(x.astype("bfloat16")).astype("float32")
        np.testing.assert_allclose(found, x @ change.T, rtol=0.03)
    assert not any("adapter" in name for name in named_leaves(model.trained()))
