"""A run gives the same results with other sizes, and lowers them when memory runs out."""

import json
import re

import jax
import jax.numpy as jnp
import pytest

from lamer_jax import LamerError, load_config, train
from lamer_jax.algorithm import rollouts, updates
from lamer_jax.sizing import devices
from tests.helpers.commands import untimed

KEYS = ["rollout.lanes", "rollout.prefill_lanes", "rollout.prefill_tokens"]
KEYS += ["train.microbatch_tokens", "train.remat"]
SHORT = {"train.steps": 2, "train.tasks": 2, "train.minibatch_trials": 16, "eval.every": None}
SHORT |= {"trial.turns": 3, "env.reward": "shaped", "log.report": False, "log.tensorboard": False}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("reference")
    train(load_config("minesweeper_tiny", SHORT), workdir, progress=False)
    return workdir


def assert_same_results(ours, theirs):
    work = ("cache_reuse", "useful_lanes", "update_tokens", "tokens_per_trained_token")
    for a, b in zip(untimed(ours), untimed(theirs), strict=True):
        for name in (name for name in b if not name.endswith(work)):
            assert a[name] == pytest.approx(b[name], rel=1e-3, abs=1e-5), name


def test_a_run_shows_its_sizes_and_resumes_where_others_are_chosen(
    reference, tmp_path, monkeypatch, capsys
):
    train(load_config("minesweeper_tiny", SHORT | {"train.steps": 1}), tmp_path)
    said = capsys.readouterr().err
    sizes = r"Sizes: (\d+) lane.*prefill in \d+ x \d+ tokens, and microbatches of \d+ tokens"
    assert re.search(sizes, said)[1] == "16"
    assert "Compiling the rollout." in said
    assert "Compiling the update, for microbatches of" in said
    stored = (tmp_path / "config.yaml").read_text()
    assert all(f"  {key.split('.')[1]}: auto\n" in stored for key in KEYS)
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])["time/compile"] > 0

    monkeypatch.setattr(devices, "capacity", lambda device: 1_700_000)
    train(load_config("minesweeper_tiny", SHORT), tmp_path)
    assert int(re.search(sizes, capsys.readouterr().err)[1]) < 16
    assert_same_results(tmp_path, reference)


def exhaust(passes):
    """Returns a scalar, and fails only when the program runs. The loop needs its whole array."""
    huge = jnp.ones((2**23, 2**23))  # 256 TiB
    return jax.lax.fori_loop(0, passes, lambda i, x: x.at[i, i].add(x[0, i]), huge)[0, 0]


@pytest.fixture
def little_memory(monkeypatch):
    """The rollout has room for 8 lanes, and the update for microbatches of 128 tokens."""
    rollout, update = rollouts.rollout, updates.update

    def greedy_rollout(*args, sizes, **kwargs):
        trials, memories = rollout(*args, sizes=sizes, **kwargs)
        if sizes.lanes > 8:
            trials = trials._replace(value=trials.value + exhaust(trials.reply_length.max()))
        return trials, memories

    def greedy_update(state, batch, optimizer, setup, *rest):
        state, metrics = update(state, batch, optimizer, setup, *rest)
        if setup.microbatching.tokens > 128:
            metrics["loss"] = exhaust(state.step)
        return state, metrics

    monkeypatch.setattr(rollouts, "rollout", greedy_rollout)
    monkeypatch.setattr(updates, "update", greedy_update)


@pytest.mark.parametrize(
    "noticed", ["before", pytest.param("while running", marks=pytest.mark.slow)]
)
def test_a_run_that_has_less_memory_than_estimated_goes_on_with_smaller_sizes(
    reference, little_memory, tmp_path, monkeypatch, capsys, noticed
):
    if noticed == "while running":
        monkeypatch.setattr(devices, "free_bytes", lambda device: float("inf"))
    train(load_config("minesweeper_tiny", SHORT), tmp_path, progress=False)
    said = capsys.readouterr().err
    assert "Out of device memory for the rollout. Trying again with" in said
    assert "Out of device memory for the update. Trying again with" in said
    assert_same_results(tmp_path, reference)


@pytest.mark.parametrize(
    ("stage", "settings", "advice"),
    [
        ("rollout", dict(zip(KEYS, [16, 2, 8], strict=False)), r"rollout.lanes \(now 16\) to auto"),
        pytest.param(
            "update",
            {"rollout.lanes": 8, "train.microbatch_tokens": 256, "train.remat": False},
            r"train.remat to auto, set train.microbatch_tokens \(now 256\)",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_sizes_that_the_user_has_set_are_named_and_not_lowered(
    little_memory, tmp_path, stage, settings, advice
):
    with pytest.raises(LamerError, match=f"Out of device memory for the {stage} .*{advice}"):
        train(load_config("minesweeper_tiny", SHORT | settings), tmp_path, progress=False)
