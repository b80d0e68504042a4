"""Which algorithms share their compiled programs, and that none gets a stale one."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lamer_jax import Run, build, compare, load_config
from tests.helpers import dig
from tests.helpers.algorithms import only_env
from tests.helpers.text_envs import COUNTER

TINY = {"train.tasks": 2, "train.minibatch_trials": 8, "eval.tasks": 8, "log.report": False}
SCALE = {"by": 1.0}  # No digest of a function's source follows a change of this.


def shared(first, second, preset="signpost_tiny"):
    a, b = (only_env(build(load_config(preset, TINY | each))) for each in (first, second))
    return a.rollouts is b.rollouts, a.updates is b.updates


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"seed": 1, "optim.learning_rate": 0.5, "credit.gamma_traj": 0.1}, (True, True)),
        ({"train.steps": 7, "eval.every": 3}, (True, True)),
        ({"loss.function": "cispo"}, (True, False)),
        ({"loss.kl_weight": 0.1}, (True, False)),
        ({"sampling.temperature": 0.5}, (False, False)),
        ({"trial.attempts": 2}, (False, False)),
    ],
)
def test_programs_are_shared_as_far_as_they_are_the_same(settings, expected):
    assert shared({}, settings) == expected


def scaled(tokens, loss):
    return -SCALE["by"] * tokens.advantage * tokens.log_prob, {}


class ScaledDig(dig.Dig):
    def step(self, state, action):
        state, reward = super().step(state, action)
        return state, reward * jnp.float32(SCALE["by"])


@pytest.mark.parametrize(
    "config",
    [
        lambda: load_config("signpost_tiny", {"loss.function": scaled}),
        pytest.param(lambda: dig.dig(ScaledDig), marks=pytest.mark.slow),
    ],
)
def test_a_users_code_is_compiled_again_when_a_global_has_changed(config, monkeypatch):
    first, same = (only_env(build(config())) for _ in range(2))
    monkeypatch.setitem(SCALE, "by", 2.0)
    assert first.updates is same.updates is not only_env(build(config())).updates


def on_the_host(tokens, loss):
    scale = jax.pure_callback(lambda: np.float32(SCALE["by"]), jnp.float32(0))
    return -scale * tokens.advantage * tokens.log_prob, {}


def test_a_function_that_calls_back_into_python_is_never_shared():
    assert shared(*[{"loss.function": on_the_host}] * 2) == (True, False)


@pytest.mark.slow
def test_algorithms_that_share_a_text_environments_programs_can_play_at_once():
    algorithms = [build(load_config("minesweeper_tiny", COUNTER)) for _ in range(2)]
    assert only_env(algorithms[0]).rollouts is only_env(algorithms[1]).rollouts
    assert only_env(algorithms[0]).game.text.env is not only_env(algorithms[1]).game.text.env
    params = algorithms[0].init_params(jax.random.key(0))

    def pages(seed):
        batches = (algorithms[seed].rollout(params, jax.random.key(seed), step=n) for n in range(8))
        return [np.asarray(trials.after).tolist() for trials in batches]

    alone = [pages(0), pages(1)]
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(pages, (0, 1))) == alone


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "settings"), [("signpost_tiny", TINY), ("minesweeper_tiny", COUNTER)]
)
def test_a_second_run_and_a_comparison_compile_nothing(preset, settings, tmp_path, capsys):
    def trained(name, more):
        config = load_config(preset, settings | {"train.steps": 1, "eval.every": 1} | more)
        return Run(config, tmp_path / name).train()

    first = trained("a", {})
    assert "Compiling" in capsys.readouterr().err
    with trained("b", {"seed": 1, "optim.learning_rate": 0.01}) as second:
        first.close()  # It leaves the other its workers.
        assert second.train(1).metrics[-1]["train/learning_rate"] == pytest.approx(0.01, 0.01)
    assert compare(tmp_path / "a", tmp_path / "b")
    assert "Compiling" not in capsys.readouterr().err
