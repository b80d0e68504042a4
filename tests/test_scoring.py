"""That every player is scored by the same rules, and that a score says what it rests on."""

import itertools
import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from text_envs import DOORS

from envs_jax import SokobanLevels, players
from envs_jax.host import Observation
from envs_jax.host.serving import checked
from lamer_jax import LamerError, evaluate, load_config, train
from lamer_jax.cli.main import main
from lamer_jax.evaluation import overlap
from lamer_jax.experiment.environments import list_tasks, open_environment
from lamer_jax.experiment.programs import Experiment
from lamer_jax.storage.workdir import Workdir
from lamer_jax.tools.scripted import evaluate_player


class State(NamedTuple):
    task: jax.Array
    done: jax.Array
    won: jax.Array


class OneGuess:
    """`Doors` in JAX. Stepped after its end, it gives another guess."""

    num_actions, marks = 5, "ab"

    def reset(self, key, split):
        task = jax.random.randint(key, (), 0, 500) + 500 * (split != "train")
        return State(task, jnp.array(False), jnp.array(False))

    def step(self, state, action):
        won = state.won | (action == state.task % 5)
        return State(state.task, jnp.array(True), won), 10.0 * won

    def observe(self, state):
        return state.done.astype(jnp.int8)[None]

    def legal_actions(self, state):
        return jnp.ones(5, bool)


class Noisy(OneGuess):
    """Has five tasks, whatever the split, and keeps a key."""

    def reset(self, key, split):
        start = super().reset(key, split)
        return NoisyState(
            start.task % 5, start.done, start.won, jax.random.fold_in(key, len(split))
        )

    def step(self, state, action):
        after, reward = super().step(state, action)
        return NoisyState(*after, state.key), reward


class NoisyState(NamedTuple):
    task: jax.Array
    done: jax.Array
    won: jax.Array
    key: jax.Array


class Keyed(Noisy):
    def task_features(self, state):
        return state.key


def doors(more=None, **arguments):
    return load_config("minesweeper_tiny", DOORS | {"env.args": arguments} | (more or {}))


def test_one_guess_among_five_doors_wins_one_time_in_five():
    many = {"trial.attempts": 3, "eval.tasks": 2048}
    in_jax = load_config("minesweeper_tiny", many | {"env.name": "custom", "env.entry": OneGuess})
    rows = [evaluate_player(config, "RandomPlayer") for config in (doors(many), in_jax)]
    scores = [[row[f"eval/pass@{k}"] for k in (1, 2, 3)] for row in rows]
    player = players.RandomPlayer(OneGuess())
    scores.append(players.pass_at_k(player, jax.random.key(0), steps=7, trials=2048))
    np.testing.assert_allclose(scores, [[0.2, 0.36, 0.488]] * 3, atol=0.03)
    assert rows[0]["eval/distinct_tasks"] == 999 and 480 < rows[1]["eval/distinct_tasks"] <= 500


@pytest.mark.parametrize(("game", "distinct", "trained"), [(Noisy, 5, 5), (Keyed, 64, 0)])
def test_a_key_in_a_state_makes_no_new_task_unless_the_game_says_so(game, distinct, trained):
    settings = {"env.name": "custom", "env.entry": game, "eval.tasks": 64}
    config = load_config("minesweeper_tiny", settings)
    tasks = list_tasks(config, open_environment(config))
    every = np.unique(tasks.evaluated)
    assert (len(every), overlap.count(every, tasks, [overlap.Trained(tasks)], 4)) == (
        distinct,
        trained,
    )


def test_failures_are_counted_alike_for_a_player_and_a_model(capfd):
    """The ninth task is a last batch by itself. Whatever the environment prints is no result."""
    nine = {"eval.tasks": 9, "train.tasks": 1}
    config = doors(nine, tests=9)
    every = list_tasks(config, open_environment(config)).evaluated
    last = 1000 + open_environment(config).ids(range(1000, 1009)).tolist().index(every[-1])
    settings = DOORS | nine
    del settings["train.microbatch_tokens"]
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    flags.append(f"--config.env.args={{tests: 9, broken: [{last}]}}")
    for who in ([], ["--player=RandomPlayer"]):
        assert main(["eval", "--config=minesweeper_tiny", *flags, *who]) == 0
        out, err = capfd.readouterr()
        counts = [
            json.loads(out)[f"eval/{n}"] for n in ("trials", "failed_trials", "distinct_tasks")
        ]
        assert counts == [9, 1, 9] and "A new game!" in err and "The hinge broke" in err
        assert "raised in 1 of 9 trials" in err and "only 9 distinct task(s)" in err


@pytest.mark.slow
@pytest.mark.parametrize("limit", [2, 100])
@pytest.mark.parametrize(
    "score", [evaluate, lambda config: evaluate_player(config, "RandomPlayer")]
)
def test_too_many_failures_or_nothing_else_end_an_evaluation(score, limit):
    config = doors(
        {"env.max_failures": limit, "train.tasks": 1}, tests=4, broken=[*range(1000, 1004)]
    )
    with pytest.raises(LamerError, match=r"failed in \d trials .* hinge broke"):
        score(config)


@pytest.mark.parametrize("value", ["False", b"0", (False,), float("nan"), "".isdigit])
@pytest.mark.parametrize("field", ["won", "done"])
def test_what_only_looks_true_is_no_win(field, value):
    with pytest.raises(TypeError, match=f"{field} must be True or False"):
        checked(Observation("", **{field: value}))


def test_what_programs_usually_give_for_a_truth_is_taken():
    given = [np.True_, 1, 1.0, np.False_, 0, None, ""]
    assert [checked(Observation("", won=x)).won for x in given] == [True] * 3 + [False] * 4


@pytest.mark.slow
def test_tasks_that_a_run_has_trained_on_are_counted(tmp_path, capsys):
    """A step draws four different tasks, here all that there are."""
    train(doors({"train.steps": 1}, split_at=4), tmp_path, progress=False)
    row = evaluate(doors({"eval.tasks": 6}, split_at=1, tests=6), tmp_path, progress=False)
    assert (row["eval/trained_tasks"], row["eval/distinct_tasks"]) == (3, 6)
    errors = capsys.readouterr().err
    assert "trained on 3 of these 6" in errors and "3 of these 6 tasks are in the run's" in errors


@pytest.mark.slow
def test_the_tasks_that_are_listed_again_are_those_that_were_played():
    settings = {"env.size": 4, "env.mines": 1, "train.tasks": 4, "eval.split": "all"}
    settings |= {"trial.attempts": 1, "trial.turns": 1, "eval.tasks": 300}
    experiment = Experiment(
        load_config("minesweeper_tiny", settings | {"train.trials_per_task": 64})
    )
    model, mines = experiment.initial_model(), []
    for step in (1, 2):  # Of 64 random clicks, one hits the mine.
        seen = np.asarray(experiment.train_rollout(model, step).after).reshape(4, -1, 16)
        mines += [int(np.flatnonzero(task)[0]) for task in (seen == 9).any(1)]
    tasks = experiment.tasks
    assert len(set(zip(mines, tasks.trained(2), strict=True))) == len(set(mines)) < 8
    every = np.unique(tasks.evaluated)
    counts = [overlap.count(every, tasks, [overlap.Trained(tasks)], step) for step in (0, 1, 2)]
    assert len(every) == 16 and counts == [0, len(set(mines[:4])), len(set(mines))]


def test_a_short_file_of_trained_levels_is_not_called_held_out(tmp_path, capsys):
    rooms = [
        ("#" + a + b + "  #", "# " + c + d + " #")
        for a, b, c, d in itertools.product("# ", repeat=4)
    ]
    levels = [["######", "#@$ .#", *room, "######"] for room in rooms]
    short = [levels[i] for i in SokobanLevels(levels).indices("train")]
    short = [[f"#{row}#" for row in (level[0], *level)] for level in short]  # shifted
    configs = []
    for name, some in (("long", levels), ("short", short[:4])):
        (tmp_path / name).write_text("\n\n".join(map("\n".join, some)))
        configs.append(load_config("sokoban_tiny", {"env.levels": tmp_path / name}))
    games = [open_environment(config) for config in configs]
    with Workdir(tmp_path / "run").claim(configs[0], games[0].digests()):
        pass
    experiment = Experiment(configs[1])
    trained = overlap.training_tasks(experiment, Workdir(tmp_path / "run"))
    played = np.unique(experiment.tasks.evaluated)
    assert overlap.count(played, experiment.tasks, trained, 10) == len(played) == 1
    assert "any larger collection would train on" in " ".join(games[1].notes())
    (tmp_path / "long").write_text("\n".join(levels[0]))
    assert overlap.training_tasks(experiment, Workdir(tmp_path / "run")) is None
