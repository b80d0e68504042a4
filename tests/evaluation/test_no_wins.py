"""Environments in which nothing counts as a win."""

import json
import random
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pandas
import pytest
import scipy.stats

import lamer_jax
from envs_jax.host import Observation, TextEnv
from lamer_jax import load_config
from tests.helpers.small_model import english_config


class Arms(TextEnv):
    """Two pulls of two arms. Which arm pays, and how much, depends on the task."""

    has_wins = False
    kinds = ("low", "high")

    def tasks(self, split):
        return range(40) if split == "train" else range(40, 80)

    def kind(self, task):
        return self.kinds[task % 2]

    def reset(self, task):
        self.task = task
        return Observation("Pull.", ["0", "1"])

    def step(self, action):
        reward = self.task / 8 if action == str(self.task % 2) else -0.25
        return Observation("Pull.", ["0", "1"], reward)


def learner(messages):
    """Takes arm 0 until it has seen that one lose."""
    return f"<action>{int('Reward: -0.25' in messages[0]['content'])}</action>"


def test_the_agent_sees_its_rewards_and_the_headline_is_the_return(small_folder, tmp_path):
    settings = {"env.entry": Arms, "trial.turns": 2, "trial.attempts": 2, "eval.tasks": 40}
    settings |= {"trial.memory": "trajectories", "reply.max_tokens": 40, "eval.table_prompts": True}
    config, out = english_config(small_folder, settings), tmp_path / "a.parquet"
    row = lamer_jax.evaluate(config, policy=learner, out=out, log=tmp_path / "log")
    first = [task / 4 if task % 2 == 0 else task / 8 - 0.25 for task in range(40, 80)]
    assert not [name for name in row if re.search("pass|success", name)]
    assert row["eval/return@1"] == pytest.approx(sum(first) / 40)
    assert row["eval/return@2"] == pytest.approx(sum(range(40, 80)) / 160)
    assert row["eval/high/return@1"] == pytest.approx(sum(first[1::2]) / 20)
    interval = scipy.stats.ttest_1samp(first, 0).confidence_interval()
    assert (row["eval/return_low@1"], row["eval/return_high@1"]) == pytest.approx(interval)

    prompt = pandas.read_parquet(out).query("task_id == '41' and attempt == 2").prompt.iloc[0]
    assert "Turn 1: 0\nReward: -0.25\nTurn 2: 1\nReward: 5.125\n" in prompt
    assert "Attempt 1 earned a total reward of 4.875.\n" in prompt and "failed" not in prompt
    compared = {each["metric"]: each["a"] for each in lamer_jax.compare(out, out)}
    assert compared["return@1"] == pytest.approx(row["eval/return@1"]) and "pass@1" not in compared
    page = lamer_jax.report(tmp_path / "log", tmp_path / "a.html").read_text()
    assert "<th>eval/return@2</th>" in page and "<th>eval/pass@" not in page


class State(NamedTuple):
    best: jax.Array
    done: jax.Array
    won: jax.Array


class Bandit:
    """One pull of three arms, of which one pays 1."""

    num_actions, marks = 3, "?"
    has_wins = has_splits = False

    def reset(self, key, split):
        return State(jax.random.randint(key, (), 0, 3), jnp.array(False), jnp.array(False))

    def step(self, state, action):
        return state._replace(done=jnp.array(True)), 1.0 * (action == state.best)

    def observe(self, state):
        return jnp.zeros(1, jnp.int8)

    def legal_actions(self, state):
        return jnp.ones(3, bool)


@pytest.mark.slow
@pytest.mark.heavy
def test_a_study_learns_a_bandit_from_its_rewards(tmp_path):
    settings = {"env.entry": Bandit, "trial.attempts": 4, "train.steps": 120, "eval.tasks": 256}
    settings |= {"loss.entropy_bonus": 0.02, "model.scratch.layers": 2}
    settings |= {"trial.memory": "trajectories"}
    vary = {"optim.learning_rate": [2e-3, 1e-9]}
    lamer_jax.study(config="signpost_tiny", vary=vary, seeds=[0], overrides=settings, out=tmp_path)
    (text,) = (file.read_text() for file in tmp_path.glob("*.md"))
    assert "| return@4 |" in text and "pass@" not in text and "In units of reward" in text
    assert "Not in percent: return@k" in text
    runs = lamer_jax.load_runs(tmp_path).to_pandas().query("step == 120")
    last = runs.set_index("optim.learning_rate")["eval/return@4"]
    assert last[2e-3] > 0.6 and last[1e-9] < 0.45


def closeness(row, reply):
    return len(reply) / 2


@pytest.mark.slow
def test_a_dataset_may_be_only_scored(tmp_path, capsys):
    rng = random.Random(0)
    rows = [{"question": f"{rng.random()}?", "choices": ["a", "bb"]} for _ in range(100)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"env.data": tmp_path / "a.jsonl", "env.grader": closeness, "env.has_wins": False}
    row = lamer_jax.evaluate(load_config("text_tiny", settings), player="RandomPlayer")
    assert row["eval/attempts"] == 3 and 0.6 < row["eval/return@3"] < 0.9
    assert "has_wins" not in capsys.readouterr().err
