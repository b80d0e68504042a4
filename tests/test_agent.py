"""`Agent` must meet the prompts, replies and probabilities of the compiled trial."""

import math

import jax
import pytest

from envs_jax.host import Observation
from lamer_jax import Agent, LamerError, Run, load_config
from lamer_jax.config.files import read_config
from lamer_jax.tasks.seeds import eval_tasks_key
from tests.helpers.boards import BOARD, SEEN
from tests.helpers.small_model import english_config
from tests.helpers.text_envs import COUNTER, Counter

pytestmark = pytest.mark.slow
GREEDY = {"eval.temperature": 0, "eval.tasks": 4, "train.steps": 1, "train.tasks": 2}
GREEDY |= {"optim.learning_rate": 0.05, "train.trials_per_task": 4, "train.minibatch_trials": 4}


def played(agent, reset, step, replies=None):
    """The prompt and the reply of each step."""
    found, limits = [], agent.config.trial
    given = iter(replies or [None] * 99)
    agent.reset()
    for attempt in range(limits.attempts):
        seen = reset()
        for _ in range(limits.turns):
            seen = step(seen, agent.act(seen, next(given)))
            found.append((agent.prompt, agent.reply))
            if seen.done or seen.won:
                break
        more = limits.reflects and not seen.won and attempt + 1 < limits.attempts
        assert (agent.reflect(seen, next(given) if more else None) is not None) == more
        found += [(agent.prompt, agent.reply)] * more
        if seen.won:
            break
    return found


def logged(config, workdir):
    with Run(config, workdir, progress=False) as run:
        trials = run.train().transcripts()
    assert any(step.turn is None for trial in trials for step in trial.steps)
    return trials


@pytest.mark.parametrize("kind", ["minesweeper_tiny", "sokoban_tiny", "english"])
def test_a_game_in_jax(kind, small_folder, tmp_path):
    lora = GREEDY | {"model.lora.rank": 2}
    config = english_config(small_folder, lora) if kind == "english" else load_config(kind, GREEDY)
    trials, agent = logged(config, tmp_path), Agent.load(tmp_path)
    step = jax.jit(lambda state, action: agent.step(state, action)[0], static_argnums=1)
    for trial in (trial for trial in trials if trial.split == "test"):
        key = jax.random.fold_in(eval_tasks_key(config.eval), trial.task - 1)
        start = agent.game.reset(key, "test")
        ours = played(agent, lambda start=start: start, step)
        assert ours == [(each.prompt, each.reply) for each in trial.steps]
    with pytest.raises(LamerError, match="one state of"):
        agent.act("a board")


def test_a_text_environment(tmp_path):
    config = load_config("minesweeper_tiny", COUNTER | GREEDY | {"trial.memory": "both"})
    trials, agent, env = logged(config, tmp_path), Agent.load(tmp_path), Counter()
    for trial in trials:
        task = int(trial.steps[0].before)
        sampled = [step.reply for step in trial.steps] if trial.split == "train" else None
        ours = played(agent, lambda task=task: env.reset(task), lambda _, a: env.step(a), sampled)
        assert ours == [(step.prompt, step.reply) for step in trial.steps]

    with pytest.raises(LamerError, match=r"Call reset\(\)"):
        agent.act(env.reset(4))
    agent.reset()
    with pytest.raises(LamerError, match="no attempt to reflect on"):
        agent.reflect()
    with pytest.raises(LamerError, match="legal actions"):
        agent.act(" 4")
    seen = env.step(agent.act(env.reset(4), "<action>a</action>"))
    seen = env.step(agent.act(seen))
    with pytest.raises(LamerError, match=r"to reflect\(\)"):
        agent.act(seen)
    with pytest.raises(LamerError, match="last observation"):
        agent.reflect()
    assert isinstance(agent.reflect(Observation(" a", done=True)), str)
    with pytest.raises(LamerError, match="another start"):
        agent.act(env.reset(5))
    assert agent.act(env.reset(4)) in "ab" and agent.reflect(env.step("a")) is None


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("pretrained", [False, True])
def test_the_probabilities_are_those_that_the_rollout_draws_from(
    tmp_path, small_folder, pretrained
):
    settings = {"env.size": 4, "env.mines": 2, "train.steps": 0, "eval.every": None}
    settings |= {"eval.temperature": 1, "checkpoint.keep_every": 1, "trial.memory": "trajectories"}
    settings |= {"trial.turns": 2, "trial.attempts": 2}
    if pretrained:  # Each action then has one spelling, of several tokens.
        settings |= {"model.name": small_folder, "reply.force_tags": True, "reply.max_tokens": 24}
        settings |= {"reply.reflection_tokens": 24}
    with Run(read_config("minesweeper_tiny", settings), tmp_path, progress=False) as run:
        trial = run.train().play(BOARD)
        assert trial.steps[0].before == SEEN and run.play(start=BOARD.split("\n")) == trial
    agent = Agent.load(tmp_path)
    for steps in trial.attempts:
        state = agent.board(BOARD)
        for step in steps:
            chances = agent.probabilities(state)
            assert len(chances) == step.before.count("?") and agent.probabilities(state) == chances
            if not pretrained:
                assert math.log(chances[step.action]) == pytest.approx(step.log_prob, abs=1e-4)
                entropy = -sum(p * math.log(p) for p in chances.values())
                assert entropy == pytest.approx(step.entropy, abs=1e-4)
            else:  # The sampler may cut a spelling into other tokens.
                assert (
                    math.log(chances[step.action]) > step.log_prob - 3
                    and len({*chances.values()}) > 2
                )
            state, _ = agent.step(state, agent.act(state, step.reply))
            assert agent.prompt == step.prompt
        agent.reflect(state)
