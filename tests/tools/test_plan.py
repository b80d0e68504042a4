"""Programs for accelerators that are not here, and `lamer plan`."""

import math
import os
import re
import subprocess
import sys

import jax
import pytest

from lamer_jax import load_config
from lamer_jax.algorithm import lowering
from lamer_jax.algorithm.build import assemble
from lamer_jax.cli.main import _COMPILER_ONLY, main
from lamer_jax.distributed.mesh import Imagined
from tests.helpers.algorithms import (
    batch_at,
    only_env,
)
from tests.helpers.commands import finish, start


@pytest.fixture
def libtpu():
    """It is kept out of the tests' own path, where JAX would look for a TPU with it."""
    if not os.environ.get("LAMER_TEST_LIBTPU"):
        pytest.skip("needs the TPU compiler: set LAMER_TEST_LIBTPU to a folder that holds libtpu")
    return {
        "PYTHONPATH": os.environ["LAMER_TEST_LIBTPU"],
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "0",
        "XLA_FLAGS": "",
    }


def plan(preset, topology, env=None, status=0, **settings):
    command = ["plan", f"--config={preset}", f"--topology={topology}"]
    offline = {"HF_HUB_OFFLINE": "1"} | (env or {})
    return finish(start(*command, settings=settings, env=offline), status)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["minesweeper_tiny", "webshop_tiny"])
def test_the_tpu_compiler_accepts_a_small_preset(libtpu, tmp_path, preset):
    env = libtpu | {"XDG_CACHE_HOME": str(tmp_path)}
    output = plan(preset, "v5e:2x2", env, **{"mesh.fsdp": 2, "mesh.tensor": 2})
    assert re.findall(r"(\w+) +compiled +0\.\d\d GiB", output) == ["rollout", "update"]
    assert "has 15.75 GiB" in output and output.endswith("The run fits.\n")


@pytest.mark.slow
def test_what_a_slice_cannot_hold_is_refused(libtpu):
    output = plan("minesweeper_qwen3_4b", "v5e:1x1", libtpu, 2)
    assert "No room for the weights" in output and "LoRA" in output
    settings = {"model.scratch.width": 4096, "model.scratch.heads": 8, "train.tasks": 16}
    settings |= {"trial.attempts": 1, "trial.turns": 1, "reply.max_tokens": 8192}
    output = plan("minesweeper_tiny", "v5e:1x1", libtpu, 2, **settings, **{"rollout.lanes": 128})
    assert "rollout refused by the compiler" in output and "lanes (now 128)" in output
    assert "does not know v9:2x2" in plan("minesweeper_tiny", "v9:2x2", libtpu, 2)


def test_an_estimate_says_what_overflows_and_whose_speeds_it_assumes(capsys):
    assert main(["plan", "--config=minesweeper_qwen3_4b", "--topology=gpu:1x80GB"]) == 2
    assert "the optimizer's state and the gradients together" in capsys.readouterr().err
    assert main(["plan", "--config=minesweeper_tiny", "--topology=gpu:1x16GB"]) == 0
    assert "those of an H100" in " ".join(capsys.readouterr().out.split())


def gathered_in_loops(text):
    """The sizes of the all-gathers in compiled HLO: inside any loop, and in all."""
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) .*\{\n((?:  .*\n)*)", text, re.MULTILINE))
    inside = set(re.findall(r"body=(%[\w.\-]+)", text))
    while more := {n for b in inside for n in re.findall(r"%[\w.\-]+", bodies[b])} & (
        bodies.keys() - inside
    ):
        inside |= more
    pattern = r"= \(?(\w+\[[\d,]*\]).* all-gather(?:-start)?\("
    in_loops = re.findall(pattern, "".join(bodies[name] for name in inside))
    return in_loops, re.findall(pattern, text)


@pytest.mark.slow
def test_the_compiled_decode_loop_gathers_no_weights(libtpu, qwen_folder):
    code = """
import sys
from lamer_jax import load_config
from lamer_jax.algorithm import lowering
from lamer_jax.algorithm.build import assemble
from lamer_jax.tools.topologies import tpu_devices
settings = {"model.name": sys.argv[1], "mesh.fsdp": 2, "mesh.tensor": 2, "train.tasks": 16}
config = load_config("minesweeper_smol", settings | {"rollout.lanes": 32, "reply.mask": "none"})
algorithm = assemble(config, tpu_devices("v5e:2x2"))
rollout = lowering.rollout(algorithm.environments[0])
print(rollout.lower().compile().as_text(), algorithm.model.arch.vocab)
"""
    env = os.environ | libtpu | _COMPILER_ONLY
    text = subprocess.check_output([sys.executable, "-c", code, qwen_folder], env=env, text=True)
    in_loops, everywhere = gathered_in_loops(text)
    assert len(everywhere) > len(in_loops) > 0
    for shape in in_loops:  # The logits of 32 lanes, in whatever layout.
        assert math.prod(map(int, re.findall(r"\d+", shape[3:]))) == 32 * int(text.split()[-1])
    # Replicas loop for different times, so none may wait at a barrier for all.
    assert set(re.findall(r'"barrier_type":"(\w+)"', text)) <= {"CUSTOM", "REPLICA"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "layers"),
    [pytest.param("minesweeper_qwen3_4b", 2, marks=pytest.mark.ci), ("minesweeper_qwen3_5_4b", 4)],
)
def test_both_programs_are_exported_for_a_tpu_slice_with_their_kernels(preset, layers):
    algorithm = assemble(load_config(preset), Imagined(16, "tpu"), shape_only=True, layers=layers)
    state, trials = algorithm.model.shapes, only_env(algorithm).trial_shapes()
    for program, args, kernel in (
        (
            jax.jit(lambda params: batch_at(algorithm, params, 1)),
            (state.params,),
            "paged_flash_attention",
        ),
        (jax.jit(algorithm.update), (state, trials, trials.reward), "body"),
    ):
        exported = jax.export.export(program, platforms=["tpu"])(*args)
        text = exported.mlir_module()
        assert exported.nr_devices == 16 and "all_reduce" in text
        assert re.search(f'tpu_custom_call.*kernel_name = "{kernel}', text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "count"), [("sokoban_qwen3_4b", 8), ("minesweeper_qwen3_4b_lora", 1)]
)
def test_the_plain_path_lowers_for_cuda_without_its_plugin(preset, count):
    config = load_config(preset, {"model.attention": "plain"})
    algorithm = assemble(config, Imagined(count, "gpu"), shape_only=True, layers=2)
    for stage in ("rollout", "update"):
        (traced,) = lowering.programs(only_env(algorithm), stage)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert ("all_reduce" in text) == (count > 1) and "tpu_custom_call" not in text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--topology=h100:1", 'pip install ".[cuda13]"'),
        ("--topology=h100:12", "1 to 8 cards, or hosts of 8"),
        ("--topology=h100", "Write it like h100:8"),
        ("--topology=a100:1", "Write it like h100:8"),
        ("--topology=h100:1 --layers=0", "--layers=0"),
        ("--topology=gpu:1x80GB --dump=hlo", "--dump needs a compiler"),
    ],
)
def test_a_bad_plan_gets_one_line(monkeypatch, capsys, flags, message):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    for version in (12, 13):
        monkeypatch.setitem(sys.modules, f"jax_cuda{version}_plugin", None)
    assert main(["plan", "--config=minesweeper_tiny", *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.slow
def test_the_estimate_worked_out_on_paper():
    config = load_config("minesweeper_qwen3_4b", {"rollout.lanes": 32})
    algorithm = assemble(config, Imagined(1, "gpu"), shape_only=True)
    weights = sum(w.size for w in jax.tree.leaves(algorithm.model.shapes.params))
    layer = 2560 * (2 * 4096 + 2 * 1024 + 3 * 9728 + 2) + 2 * 128
    assert weights == 36 * layer + 2560 * (151_936 + 1)
    parts = only_env(algorithm).sizes.memory()["rollout"]
    assert parts["KV cache"] == 32 * 3072 * 147_456
    assert [parts[name] // weights for name in ("weights", "optimizer")] == [4, 8]
    assert parts["sampling copy"] == 2 * weights


@pytest.mark.slow
def test_qwen3_4b_fits_one_gpu_with_lora_only():
    assert plan("minesweeper_qwen3_4b_lora", "gpu:1x80GB").endswith("the run fits.\n")
    assert "model.lora.rank" in plan("minesweeper_qwen3_4b", "gpu:1x80GB", status=2)
