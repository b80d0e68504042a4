"""The sample of a text environment: token limits, and whether its tasks replay."""

import json
import random
import re

import pytest

import lamer_jax
from envs_jax.host import Observation, TextEnv
from lamer_jax import LamerError, Run, load_config
from lamer_jax.algorithm.build import assemble
from lamer_jax.algorithm.environments import open_environment
from lamer_jax.cli.main import main
from lamer_jax.config.overrides import environments, unmeasured
from lamer_jax.storage.workdir import Workdir
from tests.helpers.algorithms import (
    only_env,
)
from tests.helpers.parity import questions
from tests.helpers.text_envs import Counter, Letter


class Pages(TextEnv):
    """Its second page has `size` characters, which are a token each. `fault` spoils the replay."""

    def __init__(self, size=100, fault=None):
        self.size, self.fault, self.steps = size, fault, 0

    def tasks(self, split):
        return range(100) if split == "train" else range(100, 200)

    def reset(self, task):
        self.rng = random.Random(None if self.fault == "unseeded" else task)
        if self.fault == "global":
            self.rng = random
            random.seed(task)
        self.steps *= self.fault == "history"
        return Observation("~", ["~", "~~"])

    def step(self, action):
        self.steps += 1
        reward = self.rng.random() + self.steps
        return Observation("~" * self.size, ["~"], reward, done=self.steps >= 2)


class Lottery(Pages):
    replays = False


class Fragile(Pages):
    def __init__(self, broken):
        super().__init__()
        self.broken = broken

    def reset(self, task):
        if task in self.broken:
            raise OSError("no such page")
        return super().reset(task)


def config(model, settings=None):
    return load_config(None, {"env.entry": Pages, "model.name": model} | (settings or {}))


@pytest.mark.parametrize("fault", ["unseeded", "global", "history"])
def test_a_task_that_does_not_replay_is_refused(fault):
    faulty = config("scratch", {"env.args": {"fault": fault}})
    with pytest.raises(LamerError, match=r"does not replay task \d+: after the actions \['~"):
        open_environment(faulty).check_data(faulty.prompt)
    declared = config("scratch", {"env.args": {"fault": fault}, "env.entry": Lottery})
    open_environment(declared).check_data(declared.prompt)


def test_the_sample_goes_on_past_a_failed_game():
    def sample(broken):
        return open_environment(
            config("scratch", {"env.entry": Fragile, "env.args": broken})
        ).sample

    first, *others = (each.task for each in sample({"broken": []}).attempts)
    assert [each.task for each in sample({"broken": [first]}).attempts] == others
    with pytest.raises(LamerError, match=r"each of its first \d+ games.*no such page"):
        sample({"broken": [*range(100)]}).openings()


def test_only_an_environment_that_is_sampled_leaves_limits_open():
    assert not unmeasured(load_config("minesweeper_tiny")) and len(unmeasured(config("x"))) == 6
    assert "prompt.menu_tokens" not in unmeasured(config("x", {"prompt.menu_tokens": 5}))


@pytest.mark.slow
def test_each_environment_gets_what_it_needs_and_a_run_keeps_it(small_folder, tmp_path):
    suites = [
        {"name": "long", "env.args": {"size": 700}, "prompt.action_tokens": 5},
        {"name": "game", "env.name": "minesweeper"},
    ]
    settings = {"eval.suites": suites, "reply.max_tokens": 32, "reply.reflection_tokens": 32}
    mix = assemble(given := config(small_folder, settings | {"prompt.remark_tokens": 32}))
    mix.close()
    found = {name: each.prompt for name, each in environments(mix.config).items()}
    # A page ends in a newline. Half as much again, up to a multiple of 16:
    assert [each.observation_tokens for each in found.values()] == [160, 1056, 512]
    assert [each.action_tokens for each in found.values()] == [16, 5, 64]
    assert found["long"].max_tokens == 4096 - 32 > found[""].max_tokens
    assert mix.environments[0].dialogue.prompt.capacity == found[""].max_tokens
    with (workdir := Workdir(tmp_path)).claim(mix.config, {}):
        assert workdir.completed(given) == mix.config
    workdir.check(given)
    with pytest.raises(LamerError, match=r"different experiment \(env.args [^;]*\)"):
        workdir.check(
            config(small_folder, settings | {"prompt.remark_tokens": 32, "env.args": {"size": 9}})
        )


@pytest.mark.slow
def test_a_first_run_needs_the_class_and_the_model(small_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    small = {"train.steps": 1, "train.tasks": 1, "eval.tasks": 2, "reply.max_tokens": 8}
    small |= {"reply.reflection_tokens": 8, "train.minibatch_trials": 8, "trial.turns": 1}
    small |= {"env.entry": f"{__name__}:Pages", "model.name": small_folder}
    flags = [f"--config.{key}={value}" for key, value in small.items()]
    assert main(["train", *flags]) == 0
    said, run = capsys.readouterr().err, Workdir("runs/custom")
    assert "prompt.observation_tokens 160" in said and "cut 12 of 12 random attempts" in said
    assert not unmeasured(run.config()) and run.rows()[-1]["train/trimmed_pages"] == 0
    assert main(["train", *flags]) == 0 and "Resuming at step 1" in capsys.readouterr().err


def reader(messages):
    found = re.search(r"CODE (\d+)", messages[-1]["content"])
    return f"<action>{found[1] if found else 'open'}</action>"


@pytest.mark.parametrize(("limit", "score", "cuts"), [(None, 1, 0), (16, 0, 8)])
def test_only_a_limit_that_was_set_cuts_a_page(small_folder, limit, score, cuts):
    settings = {"env.entry": Letter, "model.name": small_folder, "trial.attempts": 1}
    settings |= {"trial.turns": 2, "eval.tasks": 4, "prompt.observation_tokens": limit}
    row = lamer_jax.evaluate(load_config(None, settings), policy=reader, progress=False)
    assert (row["eval/pass@1"], row["eval/trimmed_pages"]) == (score, cuts)


class Growing(Counter):
    """Its held-out tasks open with a long page."""

    def reset(self, task):
        return super().reset(task)._replace(text=" a" * (1 if task < 4 else 20))


@pytest.mark.slow
@pytest.mark.ci
def test_a_run_goes_on_with_larger_limits_and_keeps_them(tmp_path):
    settings = {"env.entry": Growing, "trial.turns": 1, "trial.attempts": 1, "train.steps": 1}
    settings |= {"train.tasks": 4, "eval.tasks": 4, "model.scratch.layers": 1, "log.report": False}
    config = load_config("text_tiny", settings)
    with Run(config, tmp_path, progress=False) as run:
        assert run.config.prompt.observation_tokens < 40
        assert [row["eval/trimmed_pages"] for row in run.train().metrics] == [0, 0]
        assert " a" * 20 in run.transcripts()[0].steps[0].prompt
    with Run(config, tmp_path, progress=False) as again:
        assert again.config == run.config and again.step == 1


def test_every_question_is_measured_in_tokens(small_folder, tmp_path):
    """The rows with the most characters are not those with the most tokens."""
    texts = ["open " * 40 + str(n) for n in range(200)] + ["√" * 20 + "龍" * 130]
    (tmp_path / "a.jsonl").write_text(
        "\n".join(json.dumps({"question": t, "answer": 0}) for t in texts)
    )
    algorithm = assemble(questions(small_folder, tmp_path / "a.jsonl"))
    tokens = len(only_env(algorithm).dialogue.vocabulary.encode(texts[-1]))
    assert algorithm.config.prompt.observation_tokens >= tokens > 300
