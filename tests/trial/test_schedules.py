"""What follows an attempt, against the same rules in plain Python."""

import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest

import lamer_jax
from envs_jax.host import Observation, TextEnv
from lamer_jax import LamerError, load_config
from lamer_jax.storage.workdir import Workdir
from tests.helpers.small_model import english_config

SMALL = {"train.tasks": 6, "train.trials_per_task": 3, "train.minibatch_trials": 18}
SMALL |= {"trial.attempts": 4, "eval.tasks": 16, "rollout.lanes": 5}
SIGN = 13  # its `Trials.choice`


def until_two_wins_in_new_rooms(ending):
    """The doors change, and the prize is always behind the first."""
    task = ending.draw(ending.key)
    return ending.wins < 2, task._replace(answer=task.options[:, 0])


def test_a_users_schedule_chooses_the_starts_and_the_end():
    settings = SMALL | {"trial.schedule": until_two_wins_in_new_rooms, "train.tasks": 48}
    settings |= {"trial.attempts": 8, "trial.memory": "trajectories"}
    algorithm = lamer_jax.build(load_config("signpost_tiny", settings))
    key = jax.random.key(0)
    trials = jax.device_get(algorithm.rollout(algorithm.init_params(key), key))
    game = algorithm.environments[0].game.game
    starts = jax.vmap(lambda key: game.reset(key, "test"))(jax.random.split(key, 4096))
    held_out = {tuple(options) for options in np.asarray(starts.options)[:, 0] + 1}
    doors = trials.before[..., 0, :6]
    returns = lamer_jax.step_returns(trials, algorithm.config.credit)
    prompts = algorithm.prompts(trials)
    for task, trial in np.ndindex(48, 3):
        steps = np.flatnonzero(trials.live[task, trial])
        won = trials.won[task, trial, steps].tolist()
        assert won[1:] == (trials.choice == doors[..., 0])[task, trial, steps[1:]].tolist()
        assert sum(won[:-1]) < 2 and (sum(won) == 2 or len(won) == 8)
        assert not held_out & {tuple(row) for row in doors[task, trial, steps]}
        assert (doors[task, trial, :2] == doors[task, 0, :2]).all()  # A group meets the same tasks.
        expected = [sum(10 * 0.9**k * w for k, w in enumerate(won[n:])) for n in steps]
        np.testing.assert_allclose(returns[task, trial, steps], expected, rtol=1e-5)
        assert prompts[task, trial, steps[-1]].count(" won") == sum(won[:-1])
    assert (trials.won.sum(-1) == 2).any() and len(np.unique(doors[:, 0, 1], axis=0)) > 40


@pytest.mark.slow
def test_scores_tables_and_reports_count_a_trial_with_several_wins_once(tmp_path):
    settings = {"trial.schedule": "all_attempts", "trial.memory": "trajectories", "eval.tasks": 200}
    config = load_config("signpost_tiny", settings)
    files = [tmp_path / "a.parquet", tmp_path / "b.parquet"]
    row = lamer_jax.evaluate(config, player="RandomPlayer", out=files[0], log=tmp_path / "log")
    won = pandas.read_parquet(files[0]).pivot(index="trial", columns="attempt", values="won")
    assert won.shape == (200, 3) and (won.sum(axis=1) > 1).any() and row["eval/attempts"] == 3
    lamer_jax.evaluate(config.model_copy(update={"seed": 1}), player="RandomPlayer", out=files[1])
    compared = {each["metric"]: each["a"] for each in lamer_jax.compare(*files)}
    for k in (1, 2, 3):
        passes = won.loc[:, :k].any(axis=1).mean()
        assert (row[f"eval/pass@{k}"], compared[f"pass@{k}"]) == pytest.approx((passes, passes))
        wins = won[k].mean()
        assert (row[f"eval/success@{k}"], compared[f"success@{k}"]) == pytest.approx((wins, wins))
    titles = [trial.title for trial in Workdir(tmp_path / "log").transcripts(0)]
    assert sum("won in attempts" in title for title in titles) == (won.sum(axis=1) > 1).sum()
    page = lamer_jax.report(tmp_path / "log", tmp_path / "a.html").read_text()
    assert "<th>eval/success@3</th>" in page


@pytest.fixture(scope="module")
def branched():
    settings = SMALL | {"trial.shared_first_attempt": True, "trial.memory": "both"}
    settings |= {"env.name": "maze", "trial.turns": 3, "trial.attempts": 2}
    settings |= {"train.tasks": 24, "train.minibatch_trials": 72}
    algorithm = lamer_jax.build(load_config("signpost_tiny", settings))
    key = jax.random.key(0)
    state = algorithm.init(key)
    return algorithm, state, jax.device_get(algorithm.rollout(state.params, key))


def test_the_trials_of_a_task_branch_from_one_first_attempt(branched):
    _, _, trials = branched
    assert (trials.shared == trials.live & (trials.attempt == 0)).all()
    for field in (trials.tokens, trials.log_probs, trials.reward):
        assert (field == field[:, :1])[trials.shared].all()
    won_at_once = (trials.won & trials.shared).any((1, 2))
    assert 0 < won_at_once.sum() < 24
    assert (trials.reflection.sum(-1) == ~won_at_once[:, None]).all()
    remarks = trials.remark_hash.max(-1)[~won_at_once]
    assert np.mean([len(set(group)) for group in remarks.tolist()]) > 2.5
    # The first turn after the branch sees the same start as the first attempt did.
    after_reflection = np.roll(trials.reflection, 1, -1)
    assert (trials.anchor == trials.anchor[:, :, :1]).all(-1)[after_reflection].all()


@pytest.mark.slow
@pytest.mark.ci
def test_a_shared_attempt_is_trained_on_once_with_its_mean_advantage(branched):
    algorithm, state, trials = branched
    advantages = np.random.default_rng(0).normal(size=trials.reward.shape).astype(np.float32)
    copies = trials.shared & (np.arange(3) > 0)[:, None]
    by_hand = jax.tree.map(np.copy, trials._replace(shared=0 * trials.shared > 0))
    by_hand.reply_length[copies] = by_hand.prompt_length[copies] = 0
    means = np.where(trials.shared, advantages.mean(1, keepdims=True), advantages)
    _, ours = algorithm.update(state, trials, advantages)
    _, expected = algorithm.update(state, by_hand, means)
    for name in ("loss", "grad_norm", "update_tokens"):
        assert float(ours[name]) == pytest.approx(float(expected[name]), rel=1e-5)
    assert ours["logprob_gap"] < 1e-5


class Rooms(TextEnv):
    """Room t is won by the word t % 2. Each page tells what the environment knows."""

    sees_replies = True
    kinds = ("even", "odd")

    def kind(self, task):
        return self.kinds[task % 2]

    def tasks(self, split):
        return range(0, 40) if split == "train" else range(40, 80)

    def reset(self, task):
        self.task = task
        return Observation(f"room{task}.", ["0", "1"])

    def step(self, action):
        won = action == str(self.task % 2)
        return Observation(f"was{self.task}in{action.attempt}.", reward=won, done=True, won=won)

    def symbols(self):
        return [*"0123456789.", "room", "was", "in", "<action>0</action>", "<action>1</action>"]


def same_parity(ending):
    return True, ending.draw(ending.key) // 2 * 2 + ending.start % 2


def out_of_the_split(ending):
    return True, ending.start % 40


@pytest.mark.slow
@pytest.mark.parametrize(
    "schedule", ["all_attempts", pytest.param(same_parity, marks=pytest.mark.ci)]
)
def test_a_text_environment_branches_and_changes_its_task(schedule):
    settings = SMALL | {"env.entry": Rooms, "trial.turns": 1, "trial.schedule": schedule}
    settings |= {"trial.shared_first_attempt": True, "trial.memory": "both"}
    with lamer_jax.Run(load_config("text_tiny", settings), progress=False) as run:
        transcripts = run.read(run.rollout())
    rooms_by_task = {}
    for trial in transcripts:
        turns = [step for step in trial.steps if step.turn]
        rooms = [int(re.fullmatch(r"room(\d+)\.", step.before)[1]) for step in turns]
        assert [step.after for step in turns] == [f"was{r}in{n}." for n, r in enumerate(rooms, 1)]
        assert [step.won for step in turns] == [step.action == str(rooms[0] % 2) for step in turns]
        assert rooms_by_task.setdefault(trial.task, rooms) == rooms and max(rooms) < 40
        assert turns[-1].prompt.startswith(f"start:room{rooms[-1]}.")
        if schedule is same_parity:
            shown = re.findall(r"earlier:room(\d+)", turns[-1].prompt)
            assert list(map(int, shown)) == rooms[:-1]
    assert any(len(set(rooms)) > 2 for rooms in rooms_by_task.values()) == (schedule is same_parity)


@pytest.mark.slow
def test_other_players_follow_a_schedule_in_text_which_cannot_leave_its_split(
    small_folder, tmp_path
):
    def config(schedule):
        settings = {"env.entry": Rooms, "trial.turns": 1, "trial.schedule": schedule}
        return english_config(small_folder, settings | {"eval.tasks": 40, "reply.max_tokens": 40})

    def policy(messages):
        text = messages[0]["content"]
        parity = int(re.search(r"room(\d+)", text)[1]) % 2
        return "<remark>.</remark>" if "<remark>" in text else f"<action>{parity}</action>"

    row = lamer_jax.evaluate(config("new_tasks"), policy=policy, out=tmp_path / "a.parquet")
    assert row["eval/success@3"] == row["eval/odd/pass@1"] == 1 and "eval/odd/pass@2" not in row
    table = pandas.read_parquet(tmp_path / "a.parquet")
    assert ((table.kind == "odd") == (table.action.ffill() == "1")).all()
    row = lamer_jax.evaluate(config("new_tasks"), player="RandomPlayer")
    assert row["eval/attempts"] == 3 and 0.2 < row["eval/success@3"] < 0.8
    with pytest.raises(LamerError, match="outside the test split"):
        lamer_jax.evaluate(config(out_of_the_split), player="RandomPlayer")


def returns_a_number(ending):
    return ending.reward


def returns_another_start(ending):
    return True, jnp.zeros(3)


def decides_in_python(ending):
    return False if ending.won else True  # noqa: SIM211


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (returns_a_number, r"must return one bool.*float32\[\]"),
        (returns_another_start, r"a start like ending\.start"),
        (decides_in_python, r"raised TracerBoolConversionError in .*test_schedules\.py, line"),
        ("sometimes", "should be until_win, all_attempts, new_tasks or a function"),
    ],
)
def test_a_bad_schedule_is_refused_at_start_up(schedule, message):
    with pytest.raises(LamerError, match=message):
        lamer_jax.build(load_config("signpost_tiny", {"trial.schedule": schedule}))


def test_a_filter_cannot_drop_the_shared_attempts_that_win():
    with pytest.raises(LamerError, match="would drop every task whose shared first attempt wins"):
        load_config("signpost_tiny", {"trial.shared_first_attempt": True, "train.filter": "varied"})


class NeverTheSame(Rooms):
    replays = False

    def reset(self, task):
        return super().reset(random.randrange(10**6))


def test_an_environment_that_cannot_replay_needs_a_schedule_that_does_not_ask_it_to():
    def build(**settings):
        given = {"env.entry": NeverTheSame, "trial.turns": 1} | settings
        lamer_jax.build(load_config("text_tiny", given)).close()

    with pytest.raises(LamerError, match=r"does not replay.*trial\.schedule to new_tasks"):
        build()
    build(**{"trial.schedule": "new_tasks"})
    build(**{"trial.attempts": 1})
