"""Several environments in a run: their config and schedule, and whole runs."""

import random
import shutil

import jax
import numpy as np
import pytest

from lamer_jax import LamerError, Run, evaluate, load_config, report, train
from lamer_jax.cli.main import main
from lamer_jax.config import mix
from lamer_jax.config.files import to_yaml
from lamer_jax.config.overrides import environments, with_overrides
from lamer_jax.storage.workdir import Workdir
from tests.helpers import fakes
from tests.helpers.commands import contents, stored, untimed
from tests.helpers.pages import trial_html

FILE = """\
extends: sokoban_tiny
env: {boxes: 3}
train:
  mix:
    - name: 5x5
      weight: {1: 3, 101: 1e0}
      env: {name: minesweeper, size: 5}
      prompt.wording.act: "\\ngo:"
    - env.levels: levels.txt
      env.boxes: 2
eval.suites:
  - {name: long, trial.attempts: 5, eval.temperature: 5e-1}
"""


def test_a_file_python_and_the_command_line_give_the_same_lists(tmp_path):
    (levels := tmp_path / "levels.txt").touch()
    (tmp_path / "a.yaml").write_bytes(b"\xef\xbb\xbf" + FILE.replace("\n", "\r\n").encode())
    config = load_config(tmp_path / "a.yaml")
    first = {"name": "5x5", "weight": {101: 1, 1: 3}, "env.name": "minesweeper", "env.size": 5}
    listed = [first | {"prompt": {"wording": {"act": "\ngo:"}}}, {"env": {"levels": levels}}]
    settings = {"env.boxes": 3, "train.mix": listed, "train.mix.sokoban.env.boxes": 2}
    suites = "[{name: long, eval: {temperature: 0.5}, trial.attempts: 5}]"
    listed[1]["env.boxes"] = 2
    assert load_config("sokoban_tiny", settings | {"eval.suites": suites}) == config
    (tmp_path / "b.yaml").write_text(to_yaml(config))
    assert load_config(tmp_path / "b.yaml") == config == with_overrides(config, {})

    found = environments(config)
    assert list(found) == ["5x5", "sokoban", "long"] and found["sokoban"].env.levels == str(levels)
    assert (found["5x5"].get("env.boxes"), found["long"].env.boxes) == (None, 3)
    assert [each.trial.attempts for each in found.values()] == [3, 3, 5]
    changed = with_overrides(config, {"train.mix.5x5.weight": "{1: 0, 9: 2}"})
    assert changed.train.mix[0].weight == ((1, 0), (9, 2))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.mix": "[{env.sise: 4}]"}, "Did you mean env.size"),
        ({"train.mix": "[{wieght: 4}]"}, "Did you mean weight"),
        (
            {"train.mix": "[{env.size: 4}, {env.size: 6}]"},
            "Two environments are called minesweeper",
        ),
        (
            {"train.mix": "[{name: a, env.size: 99}]"},
            "a: env.size is '99' in its entry of train.mix",
        ),
        ({"train.mix": "[{name: a, env.boxes: 3}]"}, "a: In env, boxes has no effect"),
        ({"train.mix": "[{name: a/b}]"}, "cannot be part of a metric"),
        ({"train.mix": "[{optim.beta1: 0}]"}, "cannot be set for minesweeper alone"),
        ({"train.mix": "[{trial.attempts: 2}]"}, "Set it for the whole run"),
        ({"train.mix": "[{weight: -1}]"}, "Give a number from 0"),
        ({"train.mix": "[{weight: nan}]"}, "Give a number from 0"),
        ({"train.mix": "[{weight: {1: 1, 50: 0}}]"}, "is 0 at step 50"),
        ({"train.mix": "[minesweeper, sokoban]"}, "takes a list with the settings"),
        ({"train.mix": "[{a"}, "Cannot read train.mix"),
        ({"train.mix": [{"name": f"n{i}"} for i in range(33)]}, "the limit is 32"),
        ({"train.mix": "[{name: loss}]"}, "but not loss"),
        ({"train.mix": "[{env.name: sokoban}]", "overlay": "release"}, "would need others"),
        ({"train.mix.a.weight": 2}, "it has none"),
        ({"eval.suites": "[{weight: 2}]"}, "Remove it"),
        ({"train.mix": "[{trial.memory: both}]", "method": "gigpo"}, "gigpo has trial.memory none"),
    ],
)
def test_a_bad_list_is_refused(settings, message):
    with pytest.raises(LamerError, match=message):
        load_config("minesweeper_tiny", settings)


@pytest.mark.parametrize("seed", range(10))
def test_each_environment_stays_within_two_steps_of_its_share(seed):
    rng, steps = random.Random(seed), np.arange(1, 301)
    knots = [
        {s: rng.choice([0, 0.1, 1, 7]) for s in (1, 80, 200)} for _ in range(rng.randint(1, 4))
    ]
    entries = [
        mix.Entry(str(i), tuple(weight.items()), {}) for i, weight in enumerate([{1: 0.5}, *knots])
    ]
    weights = np.array([np.interp(steps, *zip(*e.weight, strict=True)) for e in entries])
    chosen = np.array([int(name) for name in map(mix.Schedule(entries), steps.tolist())])
    taken = chosen == np.arange(len(entries))[:, None]
    assert np.abs(taken.cumsum(1) - (weights / weights.sum(0)).cumsum(1)).max() < 2
    assert (weights[taken] > 0).all() and mix.Schedule(entries)(300) == str(chosen[-1])


LISTS = {"train.mix": "[{name: a, weight: 2}, {name: b, trial.turns: 3, eval.tasks: 20}]"}
LISTS |= {"eval.suites": "[{name: c, trial.attempts: 5}]"}


def test_a_run_logs_shows_and_resumes_by_environment(tmp_path, monkeypatch, capsys):
    fakes.install(monkeypatch)
    config, whole = fakes.config(LISTS), tmp_path / "whole"
    rows = train(config, whole)
    assert "step 12: c, held-out pass@1" in capsys.readouterr().err
    assert ["ab"["train/b/reward" in row] for row in rows[1:]] == list("aba" * 4)
    assert not any("train/pass@1" in row or "train/c/loss" in row for row in rows)
    last = rows[-1]
    pooled = (40 * last["eval/a/pass@3"] + 20 * last["eval/b/pass@3"]) / 60
    assert last["eval/pass@3"] == pytest.approx(pooled) and last["eval/trials"] == 60
    assert last["eval/distinct_tasks"] == 40  # The tasks of b are among those of a.
    assert "eval/c/pass@5" in last and "eval/pass@5" not in last
    shown = {s: {t.environment for t in Workdir(whole).transcripts(s)} for s in range(13)}
    assert [shown[s] for s in (0, 1, 2, 3, 5, 6)] == [{*"abc"}, {"a"}, {"b"}, set(), {"b"}, {"a"}]
    page = report(whole, tmp_path / "a.html").read_text()
    assert "whole: c</td>" in page and "b, task 1" in trial_html(page)

    with Run(with_overrides(config, {"train.steps": 4}), tmp_path / "parts", False) as run:
        assert run.train().environment == "b"
        with pytest.raises(LamerError, match=r"no environment 'd'\. Choose from a, b, c"):
            run.play(environment="d")
    train(config, tmp_path / "parts", progress=False)
    assert untimed(tmp_path / "parts") == untimed(whole)
    assert contents(tmp_path / "parts" / "trials") == contents(whole / "trials")
    with pytest.raises(LamerError, match=r"train\.mix\.b\.trial\.turns is 3 there, not 4"):
        train(with_overrides(config, {"train.mix.b.trial.turns": 4}), whole)


def test_a_batch_stays_with_its_environment(monkeypatch):
    fakes.install(monkeypatch)
    with Run(fakes.config(LISTS | {"eval.every": None}), progress=False) as run:
        run.update(trials := run.rollout())
        assert {trial.environment for trial in run.read(trials)} == {"a"}
        with pytest.raises(LamerError, match="are of a, and the next step trains on b"):
            run.update(trials)


def test_a_key_that_an_entry_hides_is_named(tmp_path, capsys):
    with pytest.raises(LamerError, match="every environment has its own"):
        load_config("mix_tiny", {"env.size": 7})
    assert "set train.mix.sokoban.env.size" in capsys.readouterr().err
    flags = ["--config=mix_tiny", "--config.train.mix.sokoban.eval.split=test", f"--out={tmp_path}"]
    assert main(["study", "tune", *flags]) == 2
    assert "This study sets eval.split itself" in capsys.readouterr().err


COUNTER = {"name": "counter", "env": {"name": "custom", "entry": "tests.helpers.text_envs:Counter"}}
COUNTER |= {"prompt": {"menu_tokens": 0, "observation_tokens": 2, "summary_tokens": 2}}
COUNTER |= {"prompt.action_tokens": 1, "reply.trie_tokens": 8, "weight": {2: 0, 3: 1}}
REAL = {"train.steps": 8, "train.tasks": 2, "train.minibatch_trials": 8, "trial.turns": 3}
REAL |= {"train.mix": [{}, COUNTER], "eval.tasks": 4, "eval.every": 4, "checkpoint.every": 4}
REAL |= {"optim.function": "optax.contrib:muon", "train.filter": "varied"}


@pytest.mark.slow
def test_a_game_and_a_text_environment_compile_once_and_resume_exactly(tmp_path, capsys):
    config, whole, compiled = load_config("minesweeper_tiny", REAL), tmp_path / "whole", []

    def listen(event, *_, fun_name="", **__):
        if event.endswith("/backend_compile_duration"):
            compiled.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        rows = train(config, whole, progress=False)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    for program in ("_training", "_evaluation", "_update"):
        assert compiled.count(f"jit({program})") == 2
    assert [row["step"] for row in rows if "train/counter/score@1" in row] == [4, 6, 8]
    assert all(row["train/logprob_gap"] < 1e-5 for row in rows[4::2])
    assert rows[-1]["eval/counter/trained_tasks"] == rows[-1]["eval/minesweeper/trained_tasks"] == 0

    again = shutil.copytree(whole, tmp_path / "again")
    shutil.rmtree(again / "checkpoints" / "8")
    train(config, again, progress=False)
    assert untimed(again) == untimed(whole)
    np.testing.assert_equal(stored(again, 8, "adam"), stored(whole, 8, "adam"))
    assert evaluate(workdir=whole, progress=False).items() <= rows[-1].items()
    for command, expected in [
        (["play", f"--workdir={whole}", "--environment=counter"], "counter, task 1, trial 1"),
        (["eval", f"--workdir={whole}", "--player=RandomPlayer"], '"eval/counter/pass@3"'),
        (["plan", f"--config={whole / 'config.yaml'}", "--topology=gpu:1x80GB"], "# counter"),
        (["export", f"--workdir={whole}", f"--out={tmp_path / 'model'}"], ""),
    ]:
        assert main(command) == 0 and expected in capsys.readouterr().out


@pytest.mark.slow
def test_a_suite_that_shares_tasks_with_the_mix_is_not_called_held_out(monkeypatch):
    fakes.install(monkeypatch)
    monkeypatch.setattr(fakes.FakeEnvironment, "invents_tasks", False)
    lists = {"train.mix": "[{name: a, env.size: 6}, {name: b, weight: {4: 0, 5: 9}}]"}
    lists |= {"eval.suites": "[{name: c, eval.split: all, eval.tasks: 200}]"}
    with Run(fakes.config(lists | {"env.size": 4, "env.mines": 1}), progress=False) as run:
        counts = [row.get("eval/c/trained_tasks") for row in run.train().metrics]
    assert counts[0] == counts[4] == 0 < counts[8] <= counts[12]
