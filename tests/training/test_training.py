"""Resuming, locking, signals and guards, on fake programs. `test_run.py` has the real ones."""

import json
import shutil
import signal

import numpy as np
import pytest

from lamer_jax import LamerError, Run, load_config, train
from lamer_jax.cli.main import main
from lamer_jax.storage.workdir import Workdir
from tests.helpers import fakes
from tests.helpers.commands import contents, logged, untimed

CONFIG = fakes.config()


@pytest.fixture(scope="module", autouse=True)
def faked():
    with pytest.MonkeyPatch.context() as patch:
        fakes.install(patch)
        yield


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The workdir of an uninterrupted run."""
    workdir = tmp_path_factory.mktemp("whole")
    rows = train(CONFIG, workdir, progress=False)
    assert len({row["train/loss"] for row in rows[1:]}) == 12
    return workdir


def when_logged(monkeypatch, step, action):
    log = Workdir.log
    monkeypatch.setattr(
        Workdir, "log", lambda w, row: (log(w, row), row["step"] == step and action())
    )


def test_signals_save_first_and_a_second_run_is_kept_out(whole, tmp_path, monkeypatch, capsys):
    flags = [f"--config.{k}={v}" for k, v in (fakes.SETTINGS | {"checkpoint.every": 1000}).items()]
    for number, step in ((signal.SIGINT, 2), (signal.SIGTERM, 8)):

        def disturb(number=number):
            with pytest.raises(LamerError, match="in use by another run"):
                train(CONFIG, tmp_path)
            signal.raise_signal(number)

        with monkeypatch.context() as patch:
            when_logged(patch, step, disturb)
            status = main(["train", "--config=minesweeper_tiny", f"--workdir={tmp_path}", *flags])
        assert status == 128 + number and logged(tmp_path) == step
        assert f"Saved step {step}." in capsys.readouterr().err
        assert (tmp_path / "checkpoints" / str(step)).is_dir()
    train(CONFIG, tmp_path, progress=False)
    assert untimed(tmp_path) == untimed(whole)


def test_a_signal_in_the_last_step_still_stops_the_caller(whole, tmp_path, monkeypatch):
    workdir = shutil.copytree(whole, tmp_path / "run")
    when_logged(monkeypatch, 13, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt, match="Saved step 13"):
        train(fakes.config({"train.steps": 13}), workdir, progress=False)
    assert (workdir / "checkpoints" / "13").is_dir()


def test_a_crash_loses_only_the_steps_since_the_checkpoint(whole, tmp_path, monkeypatch, capsys):
    for step in (2, 5, 11):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            when_logged(patch, step, lambda: 1 / 0)
            train(CONFIG, tmp_path, progress=False)
    train(CONFIG, tmp_path)
    assert "Resuming at step 9" in capsys.readouterr().err and untimed(tmp_path) == untimed(whole)
    assert contents(tmp_path / "trials") == contents(whole / "trials")


def test_raising_the_steps_continues_a_run(whole, tmp_path):
    train(fakes.config({"train.steps": 8, "log.profile_step": 5}), tmp_path, progress=False)
    assert len(list((tmp_path / "profile").rglob("*.xplane.pb"))) == 1
    train(CONFIG, tmp_path, progress=False)
    assert untimed(tmp_path) == untimed(whole)
    assert load_config(tmp_path / "config.yaml") == CONFIG


def test_the_command_line_and_a_run_take_the_same_steps(whole, tmp_path):
    with Run(CONFIG, tmp_path, progress=False) as run:
        for _ in range(12):
            assert run.update(run.rollout()) == run.metrics[-1]
    assert untimed(tmp_path) == untimed(whole)
    assert contents(tmp_path / "trials") == contents(whole / "trials")
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["12", "9"]


def test_a_workdir_is_refused_and_left_untouched(whole, tmp_path):
    newer = shutil.copytree(whole, tmp_path / "newer")
    (newer / "format.json").write_text('{"version": 2}')
    cleaned = shutil.copytree(whole, tmp_path / "cleaned")
    shutil.rmtree(cleaned / "checkpoints")
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(whole), contents(tmp_path)
    for config, workdir, message in [
        (fakes.config({"seed": 1}), whole, r"different experiment \(seed is 0 there, not 1\)"),
        (fakes.config({"train.steps": 5}), whole, "already reached step 12"),
        (CONFIG, cleaned, "up to step 12 but no checkpoint"),
        (CONFIG, newer, "format version 2"),
        (CONFIG, tmp_path, "not a run's workdir"),
        (CONFIG, tmp_path / "notes.txt", "is a file"),
    ]:
        with pytest.raises(LamerError, match=message):
            train(config, workdir)
    assert train(CONFIG, whole, progress=False) == Workdir(whole).rows()
    assert (contents(whole), contents(tmp_path)) == before


def test_a_log_that_is_behind_its_checkpoint_is_named(whole, tmp_path, capsys):
    workdir = shutil.copytree(whole, tmp_path / "run")
    lines = (workdir / "metrics.jsonl").read_text().splitlines(keepends=True)
    (workdir / "metrics.jsonl").write_text("".join(lines[:10]))
    rows = train(CONFIG, workdir, progress=False)
    assert "lacks 3 step(s) up to the checkpoint, from 10 to 12" in capsys.readouterr().err
    assert [row["step"] for row in rows[9:]] == [9, 12]
    assert rows[-1]["eval/pass@3"] == json.loads(lines[-1])["eval/pass@3"]


EVERY = {"checkpoint.every": 1, "checkpoint.keep": 1}


def test_weights_that_explode_do_not_replace_the_last_good_checkpoint(tmp_path, monkeypatch):
    when_logged(monkeypatch, 2, lambda: monkeypatch.setattr(fakes.FakeAlgorithm, "growth", 1e9))
    with pytest.raises(LamerError, match=r"diverged at step 3.*checkpoint of step 2 is kept"):
        train(fakes.config(EVERY), tmp_path, progress=False)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["2"]


def test_nor_do_gradients_that_stay_infinite(tmp_path):
    with Run(fakes.config(EVERY), tmp_path, progress=False) as run:
        run.train(2)
        with pytest.raises(LamerError, match=r"finite since step 3.*checkpoint of step 2 is kept"):
            for _ in range(3):
                run.update(trials := run.rollout(), trials.reward + np.nan)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["2"]


def test_a_run_whose_advantages_are_all_0_says_so(capsys):
    with Run(fakes.config({"train.steps": 2}), progress=False) as run:
        for _ in range(2):
            run.update(trials := run.rollout(), 0 * trials.reward)
    assert "step 2: every advantage has been 0 for 2 step(s)" in capsys.readouterr().err
