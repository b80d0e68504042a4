"""`experiments/bench_train.py`, on a small model. Nothing here depends on a time."""

import json
import subprocess
import sys

import pytest

from lamer_jax.bench.step_report import completed, quickest
from tests.helpers.commands import finish
from tests.helpers.paths import ROOT

SCRIPT = ROOT / "experiments" / "bench_train.py"
SMALL = {"env.size": 4, "env.mines": 2, "trial.turns": 2, "train.trials_per_task": 2}
SMALL |= {"train.minibatch_trials": 2, "reply.max_tokens": 64, "reply.reflection_tokens": 64}


def bench(*args):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([sys.executable, SCRIPT, *args], text=True, **pipes)


@pytest.mark.slow
def test_both_sides_compute_the_same_step(small_folder, tmp_path):
    pytest.importorskip("torch")
    flags = [f"--config.{k}={v}" for k, v in (SMALL | {"model.name": small_folder}).items()]
    output = finish(bench("--case=long", "--layers=1", "--json", f"--profile={tmp_path}", *flags))
    assert "has no effect" not in output
    result = json.loads(output.splitlines()[-1])
    ours, theirs = result["ours"], result["baseline"]
    assert result["speedup"] == theirs["seconds"] / ours["seconds"] and result["layers"] == 1
    assert ours["reply_tokens"] == theirs["reply_tokens"] and theirs["gap_to_ours"] < 1e-4
    assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-3)
    assert ours["update_tokens"] < theirs["update_tokens"]
    assert list(tmp_path.rglob("*.xplane.pb"))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--case=short", "window"),
        ("--config.sampling.top_k=5", "cannot vary sampling.top_k"),
        ("--config.train.task=2", "train.tasks"),
    ],
)
def test_bad_flags_are_refused(flag, message):
    assert message in finish(bench(flag), 2)


def test_the_quickest_run_is_held_against_the_highest_matmul_rate():
    runs = [{"seconds": 3, "matmul_rate": 9}, {"seconds": 2, "matmul_rate": 5, "loss": 1}]
    assert quickest(runs) == {"seconds": 2, "matmul_rate": 9, "loss": 1}


def test_the_ratios_worked_out_on_paper():
    ours = {"trials": 4, "episodes": 10, "steps": 20, "prompt_tokens": 900, "reply_tokens": 100}
    ours |= {"reply_spread": 1, "rollout_tokens": 300, "update_tokens": 400, "update_flops": 60}
    ours |= {"seconds": 5, "update_seconds": 3, "matmul_rate": 40}
    theirs = {"reply_tokens": 100, "rollout_tokens": 500, "update_tokens": 2000}
    theirs |= {"seconds": 15, "update_seconds": 12, "old_log_probs_seconds": 4, "matmul_rate": 50}
    result = completed({"ours": ours, "baseline": theirs, "rl": ours | {"episodes": 12}})
    assert (result["speedup"], result["episode_time_ratio"]) == pytest.approx((3, 1.2))
    assert result["speedup_without_old_pass"] == pytest.approx(2.2)
    names = "trials_per_second", "tokens_per_trained_token", "update_share_of_matmul"
    assert [result["ours"][name] for name in names] == pytest.approx([0.8, 7, 0.5])
    assert [result["baseline"][name] for name in names] == pytest.approx([4 / 15, 25, 0.1])
