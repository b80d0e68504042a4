"""`Run`: against `train` in one piece, and when it is never closed."""

import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import lamer_jax
from lamer_jax import LamerError, Run, load_config, train
from lamer_jax.config.files import read_config
from lamer_jax.config.overrides import with_overrides
from lamer_jax.storage.workdir import Workdir
from tests.helpers import fakes
from tests.helpers.commands import contents, saved, untimed
from tests.helpers.paths import ON_PATH
from tests.helpers.short_run import CONFIG, SETTINGS, STEPS


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("whole")
    train(CONFIG, workdir, progress=False)
    return workdir


@pytest.mark.slow
def test_a_run_in_pieces_is_the_same_run(whole, tmp_path, monkeypatch):
    settings, handler = dict(jax.config.values), signal.getsignal(signal.SIGINT)
    monkeypatch.chdir(tmp_path)
    run, workdir = Run(CONFIG, "run", progress=False), tmp_path / "run"
    monkeypatch.chdir(whole)
    first = run.play(3)
    assert (run.step, run.metrics, run.transcripts()) == (0, [], []) and not workdir.exists()
    assert run.train(2).step == 2 and run.transcripts(0)[2] == first
    for step in (3, 4, 5):
        trials = run.rollout()
        read = run.read(trials, run.advantages(trials))
        assert run.update(trials) == run.metrics[-1] and run.step == step
    assert [t.steps[0].reply for t in read[:8]] == [t.steps[0].reply for t in run.transcripts(5)]
    assert len(read) == 32 and run.metrics[-1]["time/rollout"] > 0

    # Steps 4 and 5 are not saved. Another process does them again, and goes on.
    Run.load(workdir, progress=False).train(6)
    run.save()
    assert run.step == 9

    log = Workdir.log
    with (
        monkeypatch.context() as patch,
        pytest.raises(KeyboardInterrupt, match=r"Saved step 1[01]"),
    ):
        patch.setattr(Workdir, "log", lambda *a: (log(*a), signal.raise_signal(signal.SIGINT)))
        run.train()
    assert run.train().step == STEPS
    assert untimed(workdir) == untimed(whole)
    assert contents(workdir / "trials") == contents(whole / "trials")
    assert run.evaluate() == {k: v for k, v in untimed(whole)[-1].items() if "train/" not in k}
    assert f"<td>{STEPS}</td>" in run._repr_html_()

    run.update(run.rollout())
    run.close()
    assert load_config(workdir / "config.yaml").train.steps == STEPS + 1
    assert (workdir / "checkpoints" / str(STEPS + 1)).is_dir()
    assert (dict(jax.config.values), signal.getsignal(signal.SIGINT)) == (settings, handler)
    with pytest.raises(LamerError, match="is closed"):
        run.train()


@pytest.mark.slow
def test_a_loaded_run_is_only_read_and_bad_calls_change_nothing(whole):
    before = contents(whole)
    with Workdir(whole).claim(CONFIG, {}), Run.load(whole, progress=False) as run:
        assert run.step == STEPS and run.play(1) == run.transcripts()[0]
        trials = run.rollout()
        for call, message in [
            (lambda: run.train(1), "in use by another run"),
            (lambda: run.train(-1), "whole number"),
            (lambda: run.train(1.5), "whole number"),
            (lambda: run.play(0), "Choose from 1 to 40"),
            (lambda: run.transcripts(2), r"Choose from \[0, 1, 5"),
            (lambda: run.update(trials, np.zeros((4, 8, 1))), r"shape \(4, 8, 23\)"),
            (lambda: run.update(jax.tree.map(lambda x: x[:2], trials)), "whole batches"),
            (lambda: run.evaluate({"sampling.top_k": 1}), "Use eval.top_k"),
            (lambda: Run.load(whole, {"seed": 3}), "different experiment"),
            (lambda: Run("minesweeper_tini"), "Did you mean"),
        ]:
            with pytest.raises(LamerError, match=message):
                call()
    assert contents(whole) == before


@pytest.mark.slow
def test_update_uses_the_advantage_that_it_is_given(whole):
    with Run(CONFIG, progress=False) as run:
        trials = run.rollout()
        advantage = run.advantages(trials)
        np.testing.assert_allclose(
            advantage, lamer_jax.advantages(trials, CONFIG.credit), atol=1e-5
        )
        loss = run.update(trials, advantage)["train/loss"]
        assert loss == pytest.approx(untimed(whole)[1]["train/loss"], abs=1e-5)
        row = run.update(jax.device_get(run.rollout()), np.zeros(advantage.shape))
        assert row["train/loss"] == pytest.approx(-0.01 * row["train/entropy"], rel=1e-4)
        assert run.metrics[-1]["time/rollout"] is None
        longer = run.evaluate({"trial.attempts": 4})
        assert (longer["step"], longer["eval/pass@3"]) == (2, run.evaluate()["eval/pass@3"])
    assert os.path.exists(run.workdir)


def test_a_method_that_only_prompts_is_not_trained():
    run = Run(load_config("minesweeper_tiny", SETTINGS | {"method": "zero_shot"}))
    with pytest.raises(LamerError, match="zero_shot does not train"):
        run.train(1)
    assert not Path(run.workdir).exists()


@pytest.mark.parametrize("name", lamer_jax.presets())
def test_overrides_act_on_a_config_as_on_its_file(name):
    base = {"method": "gigpo", "prompt.wording.turn": "", "prompt.wording.act": " null\n"}
    for changes in ({}, {"optim.learning_rate": 1e-7}, {"env.name": "alfworld", "env.data": None}):
        assert with_overrides(read_config(name, base), changes) == read_config(name, base | changes)


def test_a_run_that_is_dropped_keeps_its_updates_and_its_folder(faked_in_tmp_path, monkeypatch):
    monkeypatch.setattr(lamer_jax.api, "_RUNS", "runs")
    run = Run(fakes.config(), progress=False)
    run.update(run.rollout())
    workdir = run.workdir
    del run
    gc.collect()
    assert saved(workdir) == [1] and Path(workdir).parent == Path("runs").absolute()
    Run(fakes.config(), progress=False).close()
    assert len(os.listdir("runs")) == 1


def test_a_run_keeps_its_updates_when_python_exits(tmp_path):
    script = """
import lamer_jax, pytest
from tests.helpers import fakes
fakes.install(pytest.MonkeyPatch())
run = lamer_jax.Run(fakes.config({"eval.every": None}), "run")
run.update(run.rollout())
raise KeyError("the script's own fault")
"""
    options = {"cwd": tmp_path, "env": os.environ | ON_PATH, "capture_output": True}
    done = subprocess.run([sys.executable, "-c", script], **options)
    assert done.stderr.count(b"Traceback") == 1 and saved(tmp_path / "run") == [1], done.stderr
