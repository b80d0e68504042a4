"""A user's game, advantage function and wording."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lamer_jax import LamerError, Run, step_returns
from lamer_jax.algorithm import hooks
from lamer_jax.algorithm.environments import code_digests
from lamer_jax.storage.workdir import Workdir
from lamer_jax.tools.play import ByHand
from tests.helpers.batches import batch, step
from tests.helpers.dig import Dig, Leaky, dig


class Unmarked(Dig):
    marks = (".", "#")


class Endless(Dig):
    def step(self, state, action):
        state, reward = super().step(state, action)
        return state._replace(done=jnp.array(False)), reward


class Unpaid(Dig):
    def step(self, state, action):
        return super().step(state, action)[0]


class Branching(Dig):
    def observe(self, state):
        return state.cells if state.done else -state.cells


class Twins(Dig):
    action_names = ("a", " A", *"bcdefg")


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (Leaky, "are training tasks too"),
        (Unmarked, "marks has words for 0 to 1"),
        (Endless, "set `done` along with `won`"),
        (Unpaid, "the next state and a scalar reward"),
        (Branching, r"raised TracerBoolConversionError in .*test_plugins.py, line \d+"),
        (Twins, "differ in more than case"),
    ],
)
def test_a_game_that_would_give_wrong_figures_is_refused(game, message):
    with pytest.raises(LamerError, match=message):
        Run(dig(game))


def test_a_game_and_a_wording_reach_a_pretrained_models_prompt(small_folder):
    wording = {"prompt.wording.rules": "Be bold. {default}", "prompt.wording.turn": "Dig {n}:"}
    config = dig(preset="minesweeper_smol", **wording, **{"model.name": small_folder})
    with ByHand(config, 1) as game:
        board = game.board
        assert f"Be bold. {Dig.rules}\nThe start:\n {board}\n" in game.prompt
        rock = board.split().index("#") + 1
        assert game.reply(str(rock)).after.split()[rock - 1] in "<>"
        assert f"Dig 1: {rock}\n" in game.prompt


def ones(trials, credit):
    return jnp.ones_like(trials.reward)


def per_trial(trials, credit):
    return trials.reward.sum(-1, keepdims=True)


def test_an_advantage_function_gives_each_step_a_value():
    trials = batch([[[step(), step()]]])
    key = "credit.advantage_function"
    credit = dig(**{key: ones}).credit
    function = hooks.function(key, credit.advantage_function)
    np.testing.assert_array_equal(function(trials, credit), trials.live)
    with pytest.raises(LamerError, match="per_trial must be an array of shape"):
        hooks.function(key, per_trial)(trials, credit)
    with pytest.raises(LamerError, match="found by its name"):
        dig(**{"credit.advantage_function": lambda trials, credit: 0})


@pytest.mark.slow
def test_a_users_game_is_trained_on_with_a_users_function():
    with Run(dig(**{"credit.advantage_function": ones}), progress=False) as run:
        trials = jax.device_get(run.rollout())
        logged = [t for t in run.train(1).transcripts(1) if t.split == "train"]
    assert {s.advantage for t in logged for s in t.steps} == {1}
    assert all(s.won == ("$" in s.after) for t in logged for s in t.steps)
    first = step_returns(trials, run.config.credit)[..., 0]
    np.testing.assert_allclose(first, (10 * 0.6**trials.attempt * trials.won).sum(-1), rtol=1e-5)


def test_a_run_does_not_resume_with_other_code_under_the_same_name(tmp_path, monkeypatch):
    config = dig(**{"credit.advantage_function": ones})
    with Workdir(tmp_path).claim(config, code_digests(config)):
        pass
    Workdir(tmp_path).check_content(config, code_digests(config))
    monkeypatch.setitem(globals(), "ones", per_trial)
    with pytest.raises(LamerError, match=r"code of credit\.advantage_function has changed"):
        Workdir(tmp_path).check_content(config, code_digests(config))
