"""A user's memory rule, and what every memory has to tell."""

import sys

import jax.numpy as jnp
import pytest

import lamer_jax
from lamer_jax import LamerError, load_config
from lamer_jax.tools.play import ByHand
from tests.helpers.small_model import english_config


class Tally:
    """Shows how many turns there have been, and the latest attempt's last action and remark."""

    def init(self, blank, trial):
        return 0, blank

    def update(self, memory, attempt):
        return memory[0] + attempt.turns, attempt

    def render(self, memory, write):
        turns, attempt = memory
        if write.reflecting:
            return [write.text("Not the first.\n")]
        count = write.number(turns, "Turns: ") + write.choice([", even\n", ", odd\n"], turns % 2)
        return [count, write.tokens(attempt.remark) + write.text("\n")]


def play(config, replies):
    prompts = []
    with ByHand(config, 1) as game:
        for reply in replies:
            prompts.append(game.prompt)
            game.reply(reply)
        return [*prompts, game.prompt]


@pytest.mark.parametrize(
    ("settings", "action"),
    [
        ({}, "(0, 0)"),
        pytest.param({"env.entry": "tests.helpers.text_envs:Counter"}, "a", marks=pytest.mark.slow),
    ],
    ids=["game", "text"],
)
def test_a_users_rule_writes_the_memory_and_the_failure_is_still_told(
    small_folder, settings, action
):
    settings = settings | {"trial.memory": Tally, "trial.reflections": True, "trial.turns": 1}
    prompts = play(english_config(small_folder, settings), [action, "One", action, "Two"])
    assert "Turns:" not in prompts[0] and "Not the first" not in prompts[1]
    assert "Turns: 1, odd\nOne\nAttempt 1 failed.\nYou are now in attempt 2." in prompts[2]
    assert "Not the first.\n" in prompts[3] and "Turns:" not in prompts[3]
    assert "Turns: 2, even\nTwo\nAttempt 2 failed.\nYou are now in attempt 3." in prompts[4]


def test_from_scratch_a_rules_texts_become_symbols():
    config = load_config("signpost_tiny", {"trial.memory": Tally, "trial.reflections": True})
    plain = lamer_jax.build("signpost_tiny").tokenizer.get_vocab()
    added = lamer_jax.build(config).tokenizer.get_vocab().keys() - plain.keys()
    texts = {"Turns: ", "Turns: -", ", even\n", ", odd\n", "Not the first.\n", "\n", " lost"}
    assert added == texts | set("0123456789.")


def test_from_scratch_an_empty_remark_still_tells_of_an_attempt():
    config = load_config("signpost_tiny", {"trial.memory": "reflections"})
    first, _, second = play(config, ["sign", ""])
    assert (first, second) == ("start:\nnow:\nact:", "start:\nremark:\nnow:\nact:")


@pytest.mark.slow
def test_a_blank_reflection_leaves_the_note(small_folder):
    config = english_config(small_folder, {"trial.memory": "note", "trial.turns": 1})
    assert "Your note:\nKeep\n" in play(config, ["(0, 0)", "Keep", "(0, 0)", " "])[-1]


class Grows(Tally):
    def update(self, memory, attempt):
        return jnp.zeros(2), attempt


class ReturnsText(Tally):
    def render(self, memory, write):
        return "Earlier"


class Incomplete:
    def init(self, blank, trial):
        return None


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (Tally, "set trial.reflections to true.* Check that line"),
        (Grows, "must keep the memory's shapes"),
        (ReturnsText, "must return a list of texts"),
        (Incomplete, r"the method update\(self, memory, attempt\)"),
        ("all", "should be both, trajectories, reflections, note, none or a class"),
    ],
)
def test_a_bad_rule_is_refused_at_start_up(rule, message):
    with pytest.raises(LamerError, match=message):
        lamer_jax.build(load_config("signpost_tiny", {"trial.memory": rule}))


@pytest.mark.slow
def test_a_run_notices_another_rule_and_distrusts_a_strangers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    code = (
        "from lamer_jax.trial.memories import Trajectories\nclass Mine(Trajectories):\n    x = 1\n"
    )
    (tmp_path / "my_memory.py").write_text(code)
    settings = {"trial.memory": "my_memory:Mine", "train.steps": 1, "eval.every": None}
    config = load_config("signpost_tiny", settings)
    lamer_jax.train(config, "run", progress=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another_user"))
    with pytest.raises(LamerError, match=r"my_memory:Mine \(trial\.memory\)"):
        lamer_jax.evaluate(workdir="run")
    (tmp_path / "my_memory.py").write_text(code.replace("x = 1", "shows_trajectories = False"))
    monkeypatch.delitem(sys.modules, "my_memory")
    with pytest.raises(LamerError, match=r"code of trial\.memory.* has changed"):
        lamer_jax.train(config, "run", progress=False)
