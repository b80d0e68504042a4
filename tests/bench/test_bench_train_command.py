"""`lamer bench train`: its checks, its arithmetic and its flags. Nothing here judges a speed."""

import dataclasses
import json
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lamer_jax.algorithm.models import known_shapes
from lamer_jax.bench import generation, limits, sides, train, train_command, workload
from lamer_jax.bench.random_arrays import random_like
from lamer_jax.cli.main import main
from lamer_jax.errors import LamerError
from lamer_jax.model import kernel_check
from lamer_jax.model.architecture import Architecture
from lamer_jax.model.attention import Kernels
from lamer_jax.model.weights import abstract_decoder
from tests.helpers.commands import finish, start

SMALL = Architecture(vocab=64, width=32, layers=1, heads=4, kv_heads=2, head_size=32, mlp=32)
PLAIN = Kernels("cpu", "plain", "plain")


@pytest.mark.slow
@pytest.mark.heavy
def test_the_check_of_a_machine_without_a_network():
    settings = {"model.attention": "plain", "model.lora.rank": 4, "trial.turns": 1}
    settings |= {"train.trials_per_task": 2, "train.minibatch_trials": 2}
    flags = "--model=qwen3-0.6b", "--layers=1", "--against=none", "--json"
    output = finish(start("bench", "train", *flags, settings=settings, env={"HF_HUB_OFFLINE": "1"}))
    result = json.loads(output.splitlines()[-1])
    assert len(result["checks"]) == 5 and all(row["ok"] for row in result["checks"].values())
    assert output.index("logprob_gap") < output.index("tokens/s")
    assert result["attention"].startswith("plain") and "1 of 28 layers" in output

    assert [(row["lanes"], row["tokens"]) for row in result["decoding"]] == [
        (8, 32),
        (32, 128),
        (128, 512),
    ]
    weights = 151936 * 1024 + 1024 * (2 * 2048 + 2 * 1024 + 3 * 3072)
    keys = 8 * (128 + 129 + 130 + 131)
    assert result["decoding"][0]["bytes"] == 4 * (4 * weights + keys * 2 * 8 * 128)
    assert result["prefill"]["tokens"] == 8 * 127
    assert result["bandwidth"]["source"] == result["flops"]["source"] == "measured"
    assert result["step"]["trials"] == 2 and result["cases"] == {}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model=llama", "Unknown --model 'llama'"),
        ("--model=qwen3-8b --layers=37", "use 1 to 36"),
        ("--model=qwen3-0.6b --layers=0", "use 1 to 28"),
        ("--model=qwen3-4b --layers=few", "--layers"),
        ("--model=qwen3-4b --against=torch", "Choose from trl, trl-chat, trl-vllm, tunix"),
        ("--case=questions,chess", "Unknown --case 'chess'"),
        ("--size=huge", "Unknown --size 'huge'"),
        ("--steps=1", "--steps"),
        ("--tunix-python=/no/python", "is no program"),
        ("--tunix-python=sh --config.model.lora.rank=0", "only with LoRA"),
        ("--model=qwen3-4b --config.sampling.top_k=5", "cannot vary sampling.top_k"),
        ("--model=qwen3-4b --config.model.dtype=float16", "bfloat16"),
        ("--model=qwen3-4b --lanes=4", "Unknown flag --lanes"),
    ],
)
@pytest.mark.parametrize("peer_needs", ["json", "not_installed"])
def test_bad_flags_are_refused(flags, message, peer_needs, monkeypatch, capsys):
    peers = dict.fromkeys(train_command._PEERS, ((peer_needs,), "Install it"))
    monkeypatch.setattr(train_command, "_PEERS", peers | {"tunix": (("not_installed",), "")})
    assert main(["bench", "train", *flags.split()]) == 2
    out, err = capsys.readouterr()
    assert message in err and err.count("\n") == 1 and not out


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kernels", [Kernels(), PLAIN], ids=["blockwise", "plain"])
def test_sound_kernels_pass_with_room_to_spare(kernels, dtype):
    errors = kernel_check.cache_errors(SMALL, dtype, kernels)
    errors |= kernel_check.update_errors(SMALL, dtype, kernels)
    assert (
        0
        < min(errors.values())
        <= max(errors.values())
        < kernel_check.ATTENTION_TOLERANCE[dtype] / 2
    )


def one_key_more(real, q, k, v, key_value_seq_lengths, **rest):
    lengths = None if key_value_seq_lengths is None else key_value_seq_lengths + 1
    return real(q, k, v, key_value_seq_lengths=lengths, **rest)


def no_mask(real, q, k, v, mask, **rest):
    return real(q, k, v, **rest)


def no_gradient_of_keys(real, q, k, v, **rest):
    return real(q, jax.lax.stop_gradient(k), v, **rest)


def nan_for_a_single_key(real, q, k, v, **rest):
    if rest["key_value_seq_lengths"] is None:
        return real(q, k, v, **rest)
    single = rest["key_value_seq_lengths"][:, None, None, None] == 1
    return jnp.where(single, jnp.nan, real(q, k, v, **rest))


def break_attention(monkeypatch, fault):
    real = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *a, **k: fault(real, *a, **k))


@pytest.mark.parametrize(
    ("fault", "caught"),
    [
        (one_key_more, {"decoding"}),
        (no_mask, {"prefill", "update", "gradients"}),
        (no_gradient_of_keys, {"gradients"}),
        (nan_for_a_single_key, {"decoding"}),
    ],
)
def test_a_faulty_kernel_is_caught_even_in_bfloat16(fault, caught, monkeypatch):
    break_attention(monkeypatch, fault)
    errors = kernel_check.cache_errors(SMALL, "bfloat16", PLAIN)
    errors |= kernel_check.update_errors(SMALL, "bfloat16", PLAIN)
    limit = kernel_check.ATTENTION_TOLERANCE["bfloat16"]
    assert {name for name, error in errors.items() if error > limit} == caught


@pytest.fixture
def in_this_process(monkeypatch):
    """The command's own side, where a test can reach it, on a small model."""
    shapes = dict.fromkeys(workload.MODELS.values(), dataclasses.replace(SMALL, vocab=512))
    monkeypatch.setattr("lamer_jax.algorithm.models.known_shapes", lambda: shapes)
    monkeypatch.setattr(workload, "LANES", (2,))
    monkeypatch.setattr(sides, "run", lambda side, module, folder: train.measure(folder))
    flags = "--model=qwen3-4b", "--against=none", "--json", "--config.model.attention=plain"
    return lambda: main(["bench", "train", *flags, "--config.trial.turns=1"])


@pytest.mark.slow
def test_faulty_attention_ends_the_command(in_this_process, monkeypatch, capsys):
    break_attention(monkeypatch, one_key_more)
    assert in_this_process() == 2
    out, err = capsys.readouterr()
    assert "FAILED" in err and "attention: decoding failed" in json.loads(out)["error"]
    assert "tokens/s" not in err


@pytest.mark.slow
def test_a_sampler_that_differs_from_the_loss_ends_the_command(
    in_this_process, monkeypatch, capsys
):
    from lamer_jax.rollout import generate

    real = generate.log_policy
    monkeypatch.setattr(generate, "log_policy", lambda logits, *rest: real(1.1 * logits, *rest))
    assert in_this_process() == 2
    result = json.loads(capsys.readouterr().out)
    assert [name for name, row in result["checks"].items() if not row["ok"]] == ["logprob_gap"]
    assert "step" not in result and "decoding" not in result


def test_nan_fails_a_check():
    with pytest.raises(LamerError, match="logprob_gap failed"):
        train.require("logprob_gap", float("nan"), 0.05, PLAIN)


@pytest.mark.parametrize(
    ("name", "billions", "unread"),
    [("Qwen/Qwen3-0.6B", 0.596, 0), ("Qwen/Qwen3-4B", 4.022, 0), ("Qwen/Qwen3-8B", 8.191, 0.622)],
)
def test_decoding_reads_every_matrix_but_an_untied_embedding(name, billions, unread):
    arch = known_shapes()[name]
    weights = jax.tree.leaves(abstract_decoder(arch, "bfloat16"))
    assert sum(w.size for w in weights) / 1e9 == pytest.approx(billions, abs=1e-3)
    assert generation.weights_read(arch) / 1e9 == pytest.approx(billions - unread, abs=2e-3)


def test_the_cache_that_decoding_reads_worked_out_on_paper():
    assert 2 * generation.entries_cached(known_shapes()["Qwen/Qwen3-4B"]) == 147_456
    assert generation.keys_read(10, np.array([3, 1])) == (10 + 11 + 12) + 10


def test_a_data_sheet_counts_only_for_its_card_and_dtype(monkeypatch):
    monkeypatch.setattr(limits, "matmul_rate", lambda dtype: 7.0)
    h100, pcie = (
        types.SimpleNamespace(device_kind=f"NVIDIA H100 {kind}") for kind in ("80GB HBM3", "PCIe")
    )
    assert limits.bandwidth(h100) == (3.35e12, "data sheet")
    assert limits.flops(h100, "bfloat16") == (989e12, "data sheet")
    assert limits.flops(h100, "float32") == limits.flops(pcie, "bfloat16") == (7.0, "measured")


def test_random_matrices_have_full_rank_and_do_not_repeat():
    a, b = map(np.asarray, random_like([jax.ShapeDtypeStruct((256, 1024), "float32")] * 2))
    assert abs(a.mean()) < 0.01 and a.var() == pytest.approx(1 / 3, rel=0.01)
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.01
    # Marchenko and Pastur: independent entries give singular values of 32 ± 16 deviations.
    values = np.linalg.svd(a / a.std(), compute_uv=False)
    assert values.min() > 15 and values.max() < 49
