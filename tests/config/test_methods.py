"""What `method` and `overlay` set up."""

import itertools

import pydantic
import pytest

from lamer_jax import Config, LamerError, evaluate, load_config, train
from lamer_jax.algorithm.build import assemble
from lamer_jax.config import METHODS, TrialConfig
from lamer_jax.config.files import to_yaml
from lamer_jax.config.overrides import flatten

PAPER = "sokoban_qwen3_4b"


@pytest.mark.parametrize(
    ("method", "trained", "memory", "estimator", "gamma", "reasoning", "steps"),
    [
        ("lamer", (3, 8, 4), "both", "gigpo", 0.6, True, 300),
        *((m, (1, 24, 12), "none", m, 0.6, True, 300) for m in ("gigpo", "grpo", "rloo", "ppo")),
        ("memory_rl", (3, 8, 4), "trajectories", "gigpo", 0, True, 300),
        ("zero_shot", (3, 8, 4), "none", "gigpo", 0.6, False, 0),
        ("react", (3, 8, 4), "none", "gigpo", 0.6, True, 0),
        ("reflexion", (3, 8, 4), "reflections", "gigpo", 0.6, True, 0),
    ],
)
def test_one_flag_gives_a_methods_set_up(
    method, trained, memory, estimator, gamma, reasoning, steps
):
    config = load_config(PAPER, {"method": method})
    trial, sizes = config.for_training().trial, config.for_training().train
    assert (trial.attempts, sizes.trials_per_task, sizes.minibatch_trials) == trained
    assert (config.trial.attempts, config.trial.memory, config.last_step) == (3, memory, steps)
    credit = config.credit
    assert (credit.estimator, credit.gamma_traj, config.reply.reasoning) == (
        estimator,
        gamma,
        reasoning,
    )
    assert (
        Config(method=method, env=config.env, cluster=config.cluster, unset=config.unset) == config
    )


def test_any_methods_resolved_config_becomes_any_others(tmp_path):
    configs = {method: load_config(PAPER, {"method": method}) for method in METHODS}
    for old, new in itertools.product(METHODS, repeat=2):
        (tmp_path / "config.yaml").write_text(to_yaml(configs[old]))
        assert load_config(tmp_path / "config.yaml", {"method": new}) == configs[new]


def test_a_key_that_contradicts_the_method_is_refused(tmp_path):
    with pytest.raises(LamerError, match=r"method grpo has credit\.estimator grpo, not rloo"):
        load_config(PAPER, {"method": "grpo", "credit.estimator": "rloo"})
    (tmp_path / "rl.yaml").write_text("extends: minesweeper_tiny\nmethod: ppo")
    with pytest.raises(LamerError, match=r"has trial\.memory none, not both"):
        load_config(tmp_path / "rl.yaml", {"trial.memory": "both"})
    with pytest.raises(LamerError, match="this agent has no memory"):
        load_config(tmp_path / "rl.yaml", {"eval.memory": "swapped"})
    with pytest.raises(pydantic.ValidationError, match=r"has trial\.memory none"):
        Config(method="react", trial=TrialConfig(memory="both"))
    assert Config(method="react", trial=TrialConfig(turns=2)).trial.memory == "none"
    with pytest.raises(LamerError, match=r"has trial\.memory none"):
        assemble(load_config("minesweeper_tiny").model_copy(update={"method": "grpo"}))


def changes(preset, overrides, source=None):
    before = flatten(load_config(preset)).items()
    return dict(flatten(load_config(source or preset, overrides)).items() - before)


def test_the_release_overlay(tmp_path):
    everywhere = {"credit.rule": "release", "trial.memory": "reflections"}
    games = everywhere | {"env.reward": "shaped"}
    assert changes("webshop_qwen3_4b", {"overlay": "release"}) == everywhere
    assert changes("minesweeper_qwen3_4b", {"overlay": "release"}) == games
    assert changes(PAPER, {"overlay": "release"}) == games | {"credit.gamma_traj": 0.9}
    assert changes(PAPER, {"overlay": "release", "credit.gamma_traj": 0.6}) == games

    (file := tmp_path / "mine.yaml").write_text(f"extends: {PAPER}\noverlay: release\n")
    assert changes(PAPER, {}, file) == games | {"credit.gamma_traj": 0.9}
    assert changes("minesweeper_qwen3_4b", {"env.name": "minesweeper"}, file) == games
    assert changes(PAPER, {"overlay": None}, file) == {}
    assert changes(PAPER, {"method": "gigpo"}, file)["trial.memory"] == "none"
    with pytest.raises(LamerError, match="the only one is release"):
        load_config(PAPER, {"overlay": "relase"})


SHORT = {"train.steps": 2, "train.tasks": 2, "eval.tasks": 16, "trial.turns": 2}


@pytest.mark.slow
def test_ppo_with_a_kl_term_trains_on_single_attempts_and_resumes(tmp_path):
    def run(folder, steps):
        settings = SHORT | {"method": "ppo", "loss.kl_weight": 0.1, "env.reward": "shaped"}
        config = load_config("minesweeper_tiny", settings | {"train.steps": steps})
        rows = train(config, tmp_path / folder, progress=False)
        return {k: v for k, v in rows[-1].items() if not k.startswith("time/")}

    last, _ = run("whole", 2), run("resumed", 1)
    assert run("resumed", 2) == last and last["train/kl"] > 0 and last["train/value_loss"] > 0
    assert (last["train/trials"], last["train/attempts"]) == (2 * 24, 1)
    assert "train/pass@2" not in last and "eval/pass@3" in last and last["eval/attempts"] > 2
    assert "earlier:" not in (tmp_path / "whole/trials/step-000002-eval.txt").read_text()
    assert evaluate(workdir=tmp_path / "whole").items() <= last.items()
    with pytest.raises(LamerError, match="holds another model"):
        evaluate(load_config("minesweeper_tiny", SHORT), tmp_path / "whole")
