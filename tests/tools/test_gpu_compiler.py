"""What XLA's GPU compiler makes of the programs, for an H100 that is not here."""

import importlib.util
import os
import re
import subprocess
import sys

import pytest

from lamer_jax.tools.hlo import Cost, Program
from tests.helpers.commands import finish, start

AS_FOR_USERS = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "XLA_FLAGS": "", "JAX_PLATFORMS": "cpu"}
AS_FOR_USERS |= {"JAX_COMPILATION_CACHE_DIR": "", "HF_HUB_OFFLINE": "1"}
LOOPS = {"decode": "rollout", "prefill": "rollout", "microbatch": "update"}


@pytest.fixture(scope="module")
def compiler():
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        assert not os.environ.get("LAMER_TEST_GPU_COMPILER"), "The CUDA plugin is missing."
        pytest.skip('needs the GPU compiler: pip install ".[cuda13]"')


def compiled(folder, preset, topology, settings):
    """The output of `lamer plan`, and for each main loop its cost and its kernels in order."""
    flags = f"--config={preset}", f"--topology={topology}", "--layers=2", f"--dump={folder}"
    env = AS_FOR_USERS | {"XDG_CACHE_HOME": str(folder)}
    output = finish(start("plan", *flags, settings=settings, env=env))
    costs, kernels = {}, {}
    for scope, stage in LOOPS.items():
        text = (folder / f"{stage}.hlo").read_text()
        program = Program(text)
        costs[scope] = program.one_pass(program.loop(scope))
        kernels[scope] = list(program.kernels(program.loop(scope)))
        # With no help from the parser: no layer holds a loop or a branch.
        assert re.search(r'op_name="[^"]*\blayer\b', text)
        assert not re.search(r" (while|conditional)\(.*\blayer\b", text)
    # The loops that are left copy shared prefixes, and go through the replies' logits.
    assert [(cost.loops, cost.branches) for cost in costs.values()] == [(0, 0), (1, 0), (1, 0)]
    return output, costs, kernels


def attention_calls(kernels):
    return [i for i, (one, _) in enumerate(kernels) if "__cudnn$fmha" in one.attributes]


def test_qwen3_4b_on_eight_cards(compiler, tmp_path):
    settings = {"reply.mask": "legal", "sampling.top_k": 20, "sampling.top_p": 0.8}
    settings |= {"mesh.fsdp": 2, "mesh.tensor": 4, "rollout.lanes": 32, "train.remat": True}
    output, costs, kernels = compiled(tmp_path, "minesweeper_qwen3_4b", "h100:8", settings)
    assert "(data 1, fsdp 2, tensor 4)" in output
    assert "cuDNN attention" in output and output.endswith("with 2 layer(s) fits.\n")
    assert re.search(rf"decoding step, 32 lanes .* GiB +{costs['decode'].kernels} +0 +0 ", output)
    # Prefill needs only the last layer's keys. The update computes attention again, and backward.
    assert [len(attention_calls(each)) for each in kernels.values()] == [2, 1, 6]
    first, second = attention_calls(kernels["decode"])
    assert sum(cost.kernels for _, cost in kernels["decode"][first:second]) <= 20
    # Two sums in each layer, one of the embeddings, and the logits.
    assert costs["decode"].collectives == 2 * 2 + 2

    # A card's share, in bfloat16. All else moves little: a copy of a cache or a matrix would show.
    layer, cache = 2560 * (2 * 4096 + 2 * 1024 + 3 * 9728) // 2, 32 * 3072 * 1024
    in_layer = [cost for _, cost in kernels["decode"][first:second]]
    assert (
        layer + cache < sum(cost.bytes for cost in in_layer if cost.flops) < 1.1 * (layer + cache)
    )
    assert sum(cost.bytes for cost in in_layer if not cost.flops) < 0.1 * (layer + cache)
    products = 2 * 32 * (layer + 2560 * 151_936 // 4)
    assert costs["decode"].flops == products + 2 * 4 * 32 * 3072 * 1024


def test_lora_adds_few_kernels_to_a_decoding_step(compiler, tmp_path):
    output, costs, kernels = compiled(tmp_path, "sokoban_qwen3_4b_lora", "h100:1", {})
    first, second = attention_calls(kernels["decode"])
    in_layer = [cost for _, cost in kernels["decode"][first:second]]
    assert costs["decode"].kernels + (36 - 2) * sum(cost.kernels for cost in in_layer) <= 900
    # The matrices are read where they lie: a joined copy would be written and read again.
    layer = 2 * 2560 * (2 * 4096 + 2 * 1024 + 3 * 9728)
    assert sum(cost.bytes for cost in in_layer if not cost.flops) < 0.3 * layer
    assert re.search(r"take at least [\d.]+ hours", output)


@pytest.mark.slow
def test_qwen3_5_decodes_with_no_loop_and_writes_each_state_once(compiler, tmp_path):
    flags = "--config=minesweeper_qwen3_5_4b_lora", "--topology=h100:1", "--layers=4"
    env = AS_FOR_USERS | {"XDG_CACHE_HOME": str(tmp_path)}
    settings = {"rollout.lanes": 64}
    output = finish(start("plan", *flags, f"--dump={tmp_path}", settings=settings, env=env))
    assert "cuDNN attention" in output and output.endswith("with 4 layer(s) fits.\n")
    program = Program((tmp_path / "rollout.hlo").read_text())
    cost = program.one_pass(program.loop("decode"))
    kernels = list(program.kernels(program.loop("decode")))
    assert (cost.loops, cost.branches, len(attention_calls(kernels))) == (0, 0, 1)
    states = 3 * 64 * 32 * 128 * 128 * 4
    written = [cost.bytes for one, cost in kernels if "f32[64,32,128,128]" in one.shape]
    assert 2 * states <= sum(written) < 2.1 * states


def test_float32_and_a_text_environment_have_no_loops_either(compiler, tmp_path):
    settings = {"model.dtype": "float32", "sampling.top_p": 0.9}
    output, _, kernels = compiled(tmp_path, "webshop_tiny", "h100:1", settings)
    assert "plain attention (cuDNN takes no float32)" in output
    assert not any(map(attention_calls, kernels.values()))


def test_a_card_without_bfloat16_products(compiler):
    code = """
import jax
from lamer_jax import load_config
from lamer_jax.tools import topologies
from lamer_jax.algorithm import lowering
from lamer_jax.algorithm.build import assemble
topologies._H100["cuda_compute_capability"] = "{major: 7 minor: 5}"
config = load_config("minesweeper_tiny", {"trial.turns": 1})
algorithm = assemble(config, topologies.gpu_devices("h100:1"))
for stage in ("rollout", "update"):
    traced = lowering.programs(algorithm.environments[0], stage)[0]
    traced.lower().compile({"xla_gpu_enable_cub_radix_sort": False})
print(algorithm.model.dtype, algorithm.model.hardware.kernels)
"""
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | AS_FOR_USERS)
    assert output.startswith(b"bfloat16 plain attention (cuDNN needs an Ampere card")


HLO = """HloModule example

%write (a: f32[100,8], b: f32[1,8], i: s32[]) -> f32[100,8] {
  %a = f32[100,8]{1,0} parameter(0)
  %b = f32[1,8]{1,0} parameter(1)
  %i = s32[] parameter(2)
  ROOT %new = f32[100,8]{1,0} dynamic-update-slice(%a, %b, %i, %i)
}

%product (x: bf16[4,8], w: bf16[64,8]) -> bf16[4,16] {
  %x = bf16[4,8]{1,0} parameter(0)
  %w = bf16[64,8]{1,0} parameter(1)
  %part = bf16[16,8]{1,0} slice(%w), slice={[0:16], [0:8]}
  ROOT %y = bf16[4,16]{1,0} dot(%x, %part), lhs_contracting_dims={1}, rhs_contracting_dims={1}
}

%test (t: (s32[])) -> pred[] {
  %t = (s32[]) parameter(0)
  ROOT %go = pred[] constant(true)
}

%inner (v: f32[10]) -> f32[10] {
  %v = f32[10]{0} parameter(0)
  %begun = f32[10]{0} all-reduce-start(%v), metadata={op_name="f/while/body/decode/while/body/sum"}
  ROOT %ended = f32[10]{0} all-reduce-done(%begun)
}

%step (c: f32[10]) -> f32[10] {
  %c = f32[10]{0} parameter(0)
  %o = f32[100,8]{1,0} fusion(%c), calls=%write, metadata={op_name="f/while/body/decode/set"}
  %p = bf16[4,16]{1,0} fusion(%c), kind=kCustom, calls=%product
  %q = f32[10]{0} while(%c), condition=%test, body=%inner, THRICE
  %r = f32[10]{0} conditional(%c, %c, %c), branch_computations={%test, %inner}
  ROOT %s = f32[10]{0} while(%q), condition=%test, body=%inner, metadata={op_name="f/decode/while"}
}

ENTRY %main (m: f32[10]) -> f32[10] {
  %m = f32[10]{0} parameter(0)
  ROOT %all = f32[10]{0} while(%m), condition=%test, body=%step, metadata={op_name="f/while"}
}
""".replace("THRICE", 'metadata={op_name="f/decode/"}, config={"known_trip_count":{"n":"3"}}')


def test_a_pass_counted_on_paper():
    program = Program(HLO)
    written, product, sums = 32 + 32 + 4, 64 + 256 + 128, 3 + 1 + 1
    assert program.one_pass(program.loop("decode")) == Cost(
        kernels=2 + sums,
        loops=1,
        branches=1,
        collectives=sums,
        bytes=written + product + 80 * sums,
        flops=2 * 4 * 16 * 8,
    )
