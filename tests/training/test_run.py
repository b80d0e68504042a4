"""Whole runs: the files that they leave, and how they survive being stopped."""

import hashlib
import json
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

from envs_jax.splits import in_split
from lamer_jax import LamerError, evaluate, load_config, train
from lamer_jax.algorithm.build import assemble
from lamer_jax.cli.main import main
from lamer_jax.model.weights import named_leaves
from lamer_jax.storage.workdir import Workdir
from tests.helpers.algorithms import (
    key_of,
    only_env,
)
from tests.helpers.commands import contents, finish, logged, untimed, wait_for
from tests.helpers.paths import ROOT
from tests.helpers.short_run import CONFIG, SETTINGS, STEPS


@pytest.fixture(scope="module")
def launch():
    """Starts `experiments/run.py`."""
    script = ROOT / "experiments" / "run.py"
    started = []

    def start(workdir, **changes):
        flags = [f"--config.{key}={value}" for key, value in (SETTINGS | changes).items()]
        command = [sys.executable, script, "--config=minesweeper_tiny", f"--workdir={workdir}"]
        started.append(subprocess.Popen(command + flags, stderr=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture(scope="module")
def whole(launch, tmp_path_factory):
    """The workdir of an uninterrupted run."""
    workdir = tmp_path_factory.mktemp("whole")
    assert f"{STEPS}/{STEPS}" in finish(launch(workdir))
    return workdir


@pytest.mark.slow
def test_what_a_run_leaves(whole):
    rows = untimed(whole)
    assert [row["step"] for row in rows] == list(range(STEPS + 1))
    assert [row["step"] for row in rows if "eval/pass@3" in row] == [0, 8, 16, 24]
    assert all(row["train/logprob_gap"] < 1e-5 for row in rows[1:])
    assert len({row["train/loss"] for row in rows[1:]}) == STEPS
    assert (rows[0]["eval/turns"] * 40) == pytest.approx(round(rows[0]["eval/turns"] * 40))
    assert load_config(whole / "config.yaml") == CONFIG
    assert json.loads((whole / "format.json").read_text()) == {"version": 1}
    assert sorted(p.name for p in (whole / "checkpoints").iterdir()) == ["21", "24"]
    assert f"<td>{STEPS}</td>" in (whole / "report.html").read_text()
    assert len(list(whole.glob("events.out.tfevents.*"))) == 1
    text = (whole / "trials" / "step-000005-train.txt").read_text()
    assert "## Attempt 1, turn 1: reward" in text and "  | <action>(" in text


@pytest.mark.slow
def test_the_figures_of_speed_follow_from_the_others(whole):
    for row in Workdir(whole).rows()[1:]:
        seconds = row["time/rollout"] + row["time/update"]
        assert row["time/trials_per_second"] * seconds == pytest.approx(32)
        flops = row["time/update_flops_per_second"] * row["time/update"]
        assert flops == pytest.approx(row["train/update_flops"]) and flops > 0
        replies = 32 * (row["train/turns"] + row["train/reflections"])
        prefilled = row["train/prompt_tokens"] * (1 - row["train/cache_reuse"])
        tokens = prefilled + row["train/reply_tokens"] - 1 + row["train/update_tokens"] / replies
        per_trained = tokens / row["train/reply_tokens"]
        assert row["train/tokens_per_trained_token"] == pytest.approx(per_trained)
        assert 0 < row["train/useful_lanes"] <= 1 and 2**27 < row["time/peak_bytes"] < 2**34


@pytest.mark.slow
@pytest.mark.ci
def test_a_run_killed_again_and_again_gives_the_same_files(whole, launch, tmp_path):
    def saving():
        return logged(tmp_path) > 6 and any((tmp_path / "checkpoints").glob("*tmp*"))

    moments = [(tmp_path / "config.yaml").exists, lambda: logged(tmp_path) >= 2, saving]
    for moment in [*moments, lambda: logged(tmp_path) >= 17]:
        process = launch(tmp_path)
        wait_for(process, moment)
        process.kill()
        finish(process, -signal.SIGKILL)
    with open(tmp_path / "metrics.jsonl", "a") as file:
        file.write('{"step": 99, "train/lo')
    assert "Resuming at step" in finish(launch(tmp_path))
    assert untimed(tmp_path) == untimed(whole)
    assert contents(tmp_path / "trials") == contents(whole / "trials")


@pytest.mark.slow
def test_signals_save_first_and_a_second_run_is_kept_out(whole, launch, tmp_path):
    for number, moment in ((signal.SIGINT, 2), (signal.SIGTERM, 10)):
        process = launch(tmp_path, **{"checkpoint.every": 1000})
        wait_for(process, lambda moment=moment: logged(tmp_path) >= moment)
        with pytest.raises(LamerError, match="in use by another run"):
            train(CONFIG, tmp_path)
        process.send_signal(number)
        errors = finish(process, 128 + number)
        assert f"Saved step {logged(tmp_path)}." in errors
        assert (tmp_path / "checkpoints" / str(logged(tmp_path))).is_dir()
    finish(launch(tmp_path))
    assert untimed(tmp_path) == untimed(whole)


@pytest.mark.slow
def test_eval_repeats_the_logged_figures(whole, capsys):
    before = contents(whole)
    assert main(["eval", f"--workdir={whole}"]) == 0
    expected = {k: v for k, v in untimed(whole)[-1].items() if not k.startswith("train/")}
    assert json.loads(capsys.readouterr().out) == expected
    assert contents(whole) == before
    for changes, number, message in [
        ({}, 5, r"Choose from \[21, 24\]"),
        ({"model.scratch.heads": 2}, None, "holds another model"),
        ({"env.size": 6}, None, "on other symbols"),
        ({"env.size": 4}, None, "on other symbols"),
    ]:
        with pytest.raises(LamerError, match=message):
            evaluate(load_config(whole / "config.yaml", changes), whole, number)
    assert "env.size is 5 there, not 6" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.ci
def test_nothing_compiles_after_the_first_step_and_evaluation(tmp_path, monkeypatch):
    events, log = [], Workdir.log

    def listen(event, *_, **__):
        events.extend(["compile"] * event.startswith("/jax/core/compile"))

    monkeypatch.setattr(
        Workdir, "log", lambda run, row: (events.append(row["step"]), log(run, row))
    )
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        settings = SETTINGS | {"train.steps": 5, "eval.every": 2, "checkpoint.every": 1}
        train(load_config("minesweeper_tiny", settings), tmp_path, progress=False)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert "compile" in events[: events.index(1)]
    assert events[events.index(1) :] == [1, 2, 3, 4, 5]


def test_training_and_evaluation_draw_the_right_tasks(monkeypatch):
    def draw(model, task_keys, trial_keys, *, dialogue, split, **_):
        states = jax.vmap(lambda key: dialogue.text.game.reset(key, split))(task_keys)
        mines = (states.cells == 9).reshape(len(task_keys), -1)
        return (mines, jax.random.key_data(trial_keys)), None

    monkeypatch.setattr("lamer_jax.algorithm.rollouts.rollout", draw)
    monkeypatch.setattr("lamer_jax.algorithm.rollouts.with_policy_hash", lambda _, x, k: x)
    runs = [assemble(load_config("minesweeper_tiny", {"seed": seed})) for seed in (0, 1)]

    def training(run, step):
        return only_env(run).rollouts.training.jitted(None, key_of(run), step, sizes=None)

    def evaluation(run, step, first):
        return only_env(run).play_evaluation(None, key_of(run), step, first)[0]

    trained = [training(run, step) for run in runs for step in (1, 2)]
    held_out = [evaluation(run, step, 0) for run in runs for step in (1, 2)]
    held_out.append(evaluation(runs[0], 1, 128))
    assert all(in_split(mines, "train").all() for mines, _ in trained)
    assert all(in_split(mines, "test").all() for mines, _ in held_out)
    assert len({mines.tobytes() for mines, _ in trained}) == 4
    assert [(mines == held_out[0][0]).all() for mines, _ in held_out] == [True] * 4 + [False]
    keys = np.concatenate([keys.reshape(-1, 2) for _, keys in trained + held_out])
    assert len(np.unique(keys, axis=0)) == len(keys)


def test_what_checkpoints_depend_on_does_not_change_between_releases():
    algorithm = assemble(CONFIG)
    state = algorithm.model.shapes
    assert {"embed_tokens.weight", "layers.0.mlp.up_proj.weight"} < {*named_leaves(state.params)}
    assert {"count", "mu.lm_head.weight", "nu.norm.weight"} < {*named_leaves(state.optimizer)}
    words = b"|".join(only_env(algorithm).dialogue.vocabulary.spellings)
    assert hashlib.sha256(words).hexdigest()[:12] == "a7fa5f8e9aca"
