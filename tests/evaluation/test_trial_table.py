"""Trials as a table, metrics by attempt, comparisons, and the checkpoints that are kept."""

import collections
import json
import statistics

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lamer_jax
from lamer_jax import LamerError, Run, load_config
from lamer_jax.cli.main import main
from lamer_jax.evaluation.comparison import differences
from tests.helpers import fakes

# Batches of 8 cut the groups of 3 in two.
SMALL = {"train.tasks": 1, "train.minibatch_trials": 8, "rollout.lanes": 8, "log.report": False}
SMALL |= {"eval.tasks": 12, "eval.trials_per_task": 3, "env.size": 4, "env.mines": 2}
SMALL |= {"env.reward": "shaped", "trial.turns": 3, "log.trials": 36, "train.steps": 0}
SMALL |= {"eval.temperature": 1}


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    """A run, and an evaluation's metrics and rows."""
    folder = tmp_path_factory.mktemp("table")
    with Run(load_config("minesweeper_tiny", SMALL), folder / "run", progress=False) as run:
        run.train()
        metrics = run.evaluate(out=folder / "new" / "a.parquet")
        yield run, metrics, pq.read_table(folder / "new" / "a.parquet").to_pylist(), folder


def by(rows, key):
    found = collections.defaultdict(list)
    for row in rows:
        found[row[key]].append(row)
    return list(found.values())


def test_the_means_of_the_table_are_the_logged_metrics(kept):
    run, metrics, rows, _ = kept
    logged, trials = run.metrics[0], by(rows, "trial")
    assert metrics.items() <= logged.items() and len(trials) == 36
    assert len(by(rows, "task_id")) == logged["eval/distinct_tasks"]
    means = {"reward": [sum(row["reward"] for row in trial) for trial in trials]}
    means |= {name: [row[name] for row in rows] for name in ("prompt_tokens", "reply_tokens")}
    for k in (1, 2, 3):
        turns = [row for row in rows if row["attempt"] == k and row["turn"]]
        means[f"pass@{k}"] = [any(r["won"] and r["attempt"] <= k for r in t) for t in trials]
        means[f"turns@{k}"] = [len(attempt) for attempt in by(turns, "trial")]
        means[f"reward@{k}"] = [sum(r["reward"] for r in each) for each in by(turns, "trial")]
        means[f"entropy@{k}"] = [row["entropy"] for row in turns]
        before = {(row["trial"], row["action"]) for row in rows if row["attempt"] < k}
        again = [(row["trial"], row["action"]) in before for row in turns]
        assert again == [row["repeated"] for row in turns] and any(again) == (k > 1)
        means |= {f"repeated_actions@{k}": again} if k > 1 else {}
    for name, values in means.items():
        assert logged[f"eval/{name}"] == pytest.approx(statistics.fmean(values), 1e-6), name


def test_a_row_is_a_logged_step_and_its_credit_follows_the_paper(kept):
    run, _, rows, _ = kept
    for trial, own in zip(run.transcripts(), by(rows, "trial"), strict=True):
        assert (trial.task, trial.task_id) == (own[0]["task"], own[0]["task_id"])
        names = ("attempt", "turn", "reply", "reward", "log_prob", "entropy", "later_return")
        following = within = 0
        for step, row in reversed([*zip(trial.steps, own, strict=True)]):
            assert [getattr(step, n) for n in names] == pytest.approx([row[n] for n in names])
            assert step.action == (row["action"] or "")
            if row["reflection"]:
                following, within = within + 0.6 * following, 0
                assert row["return"] == row["later_return"] == pytest.approx(following, abs=1e-5)
                continue
            within = row["reward"] + 0.95 * within
            assert row["reply"] == f"<action>{row['action']}</action>"
            assert row["later_return"] == pytest.approx(0.6 * following, abs=1e-5)
            assert row["return"] == pytest.approx(within + 0.6 * following, abs=1e-5)
            assert step.step_return == pytest.approx(row["return"], abs=1e-5)
            assert 0 <= row["entropy"] <= np.log(step.before.count("?")) + 1e-6
    for group in by(rows, "task"):
        advantages = [row["advantage"] for row in group]
        assert sum(advantages) == pytest.approx(0, abs=1e-3)
    assert any(abs(sum(row["advantage"] for row in trial)) > 1 for trial in by(rows, "trial"))


def test_compare_gives_the_logged_means_and_no_difference_from_itself(kept, capsys):
    _, metrics, _, folder = kept
    file = str(folder / "new" / "a.parquet")
    assert main(["compare", file, file, "--json"]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert len(rows) == 17
    for row in rows:
        assert row["a"] == row["b"] == pytest.approx(metrics[f"eval/{row['metric']}"], 1e-6)
        assert row["low"] <= row["difference"] == 0 <= row["high"]
    pq.write_table(pa.table({"a": [1]}), folder / "other.parquet")
    for args, message in [
        ([file], "Name two"),
        ([file, "none.parquet"], "Cannot read none.parquet"),
        ([file, str(folder / "other.parquet")], "not one of ours"),
        ([file, file, "--config.eval.tasks=3"], "cannot change trials"),
    ]:
        assert main(["compare", *args]) == 2 and message in capsys.readouterr().err
    assert main(["eval", "--config=minesweeper_tiny", "--out=a.csv"]) == 2
    assert "ends in .parquet" in capsys.readouterr().err


def test_compare_evaluates_workdirs_and_keeps_suites_and_arms_apart(tmp_path, monkeypatch):
    fakes.install(monkeypatch)
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    logged = {}
    for name, own in {"a/0": {}, "a/1": {"seed": 1}, "b": {"train.steps": 1}}.items():
        config = fakes.config({"train.steps": 4, "eval.suites": [{"trial.attempts": 2}]} | own)
        logged[name] = lamer_jax.train(config, tmp_path / name, progress=False)[-1]
    rows = lamer_jax.compare(tmp_path / "a", tmp_path / "b", {"eval.task_seed": 0}, progress=False)
    passes = {(r["environment"], r["metric"]): r for r in rows if r["metric"].startswith("pass")}
    assert len(passes) == 3 + 2
    for (name, metric), row in passes.items():
        a0, a1, b = (each[f"eval/{name}/{metric}".replace("//", "/")] for each in logged.values())
        assert (row["a"], row["difference"]) == pytest.approx(((a0 + a1) / 2, (a0 + a1) / 2 - b))
    with pytest.raises(LamerError, match="differ in more than their seeds"):
        lamer_jax.compare(tmp_path, tmp_path / "b")


def test_the_interval_of_a_mean_over_turns_covers_the_truth():
    """Tasks differ in their length and their entropy, and the second agent's is 0.3 lower."""
    rng, covered = np.random.default_rng(0), []

    def table(length, level):
        task = np.repeat(np.arange(len(length)), length)
        turn = np.concatenate([np.arange(n) + 1 for n in length])
        zeros = dict.fromkeys(("won", "reward", "repeated"), np.zeros(len(task)))
        entropy = level[task] + rng.normal(0, 0.5, len(task))
        columns = {
            "task_id": task.astype(str),
            "trial": task,
            "attempt": turn * 0 + 1,
            "turn": turn,
        }
        return [pa.table(columns | zeros | {"entropy": entropy})]

    for _ in range(300):
        length, level = rng.integers(1, 8, 40), rng.normal(2, 3, 40)
        sides = table(length, level), table(length, level - rng.normal(0.3, 0.4, 40))
        (row,) = (row for row in differences(*sides, 1) if row["metric"] == "entropy@1")
        covered.append(row["low"] < 0.3 < row["high"] < row["low"] + 0.7)
    assert 0.91 < np.mean(covered) < 0.99


@pytest.mark.slow
def test_pandas_polars_and_datasets_read_the_table(kept, offline_datasets, tmp_path):
    pandas, polars = map(pytest.importorskip, ("pandas", "polars"))
    _, _, rows, folder = kept
    file = str(folder / "new" / "a.parquet")
    assert polars.read_parquet(file).to_dicts() == rows
    assert offline_datasets.Dataset.from_parquet(file, cache_dir=tmp_path).to_list() == rows
    assert pandas.read_parquet(file).reward.sum() == pytest.approx(sum(r["reward"] for r in rows))


def test_every_nth_checkpoint_stays_and_opens_but_does_not_train(tmp_path, monkeypatch):
    fakes.install(monkeypatch)
    config = fakes.config({"checkpoint.keep_every": 4, "checkpoint.keep": 1, "train.steps": 11})
    rows = lamer_jax.train(config, tmp_path, progress=False)
    assert sorted(int(p.name) for p in (tmp_path / "checkpoints").iterdir()) == [0, 4, 8, 11]
    with Run.load(tmp_path, progress=False, step=4) as run:
        assert run.step == 4 and run.evaluate()["eval/pass@1"] == rows[4]["eval/pass@1"]
        with pytest.raises(LamerError, match="would erase"):
            run.train(1)
        assert run.metrics == rows
    with pytest.raises(LamerError, match=r"Choose from \[0, 4, 8, 11\]"):
        Run.load(tmp_path, step=5)
    with pytest.raises(LamerError, match="would now lose some"):
        lamer_jax.train(fakes.config(), tmp_path, progress=False)


@pytest.mark.parametrize(
    ("settings", "idle"),
    [
        ({"credit.gamma_traj": 0.5, "method": "gigpo"}, True),
        ({"credit.gamma_traj": 0.5}, False),
        ({"prompt.observation_tokens": 9}, True),
        ({"reply.reflection_tokens": 9, "trial.memory": "trajectories"}, True),
        ({"prompt.memory_window": 1, "eval.suites": [{"trial.memory": "none"}]}, False),
        ({"model.scratch.width": 32, "model.name": "a/b"}, True),
    ],
)
def test_an_override_with_no_effect_is_refused(settings, idle):
    if idle:
        with pytest.raises(LamerError, match=f"{next(iter(settings))} has no effect"):
            load_config("minesweeper_tiny", settings)
    else:
        load_config("minesweeper_tiny", settings)


def test_log_trials_in_an_evaluation_points_to_out(monkeypatch):
    fakes.install(monkeypatch)
    run = Run(fakes.config(), progress=False)
    with run, pytest.raises(LamerError, match=r"log\.trials has no effect.*out="):
        run.evaluate({"log.trials": 256, "eval.tasks": 32})
