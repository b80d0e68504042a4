"""The count of evaluated tasks that a run has trained on."""

import itertools
import json
from typing import NamedTuple

import jax
import numpy as np
import pytest

import lamer_jax
from envs_jax import SokobanLevels
from lamer_jax import evaluate, load_config, train
from lamer_jax.algorithm.build import assemble
from lamer_jax.algorithm.environments import list_tasks, open_environment
from lamer_jax.evaluation import overlap
from lamer_jax.storage.workdir import Workdir
from tests.helpers.algorithms import (
    batch_at,
    first_params,
    only_env,
)
from tests.helpers.doors import OneGuess, doors
from tests.helpers.parity import strict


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
    algorithm = assemble(load_config("minesweeper_tiny", settings | {"train.trials_per_task": 64}))
    model, mines = first_params(algorithm), []
    for step in (1, 2):  # Of 64 random clicks, one hits the mine.
        seen = np.asarray(batch_at(algorithm, model, step).after).reshape(4, -1, 16)
        mines += [int(np.flatnonzero(task)[0]) for task in (seen == 9).any(1)]
    tasks = only_env(algorithm).tasks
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
    algorithm = assemble(configs[1])
    trained = overlap.training_tasks(algorithm, Workdir(tmp_path / "run"))
    played = np.unique(only_env(algorithm).tasks.evaluated)
    assert overlap.count(played, only_env(algorithm).tasks, trained, 10) == len(played) == 1
    assert "any larger collection would train on" in " ".join(games[1].notes())
    (tmp_path / "long").write_text("\n".join(levels[0]))
    assert overlap.training_tasks(algorithm, Workdir(tmp_path / "run")) is None


@pytest.mark.slow
@pytest.mark.ci
def test_the_tasks_of_an_earlier_run_count_as_trained_on(tmp_path):
    made = [{"question": f"Say {n}.", "answer": 0, "choices": [0, 1]} for n in range(8)]
    settings = {"env.grader": strict, "trial.attempts": 1, "model.scratch.layers": 1}
    settings |= {"train.tasks": 4, "eval.tasks": 4, "log.report": False}
    runs = [("a", [0, 1, 2, 3], 1, None), ("b", [4, 5, 6, 7], 0, "a"), ("c", [0, 1, 6, 7], 0, "b")]
    for name, trained, steps, earlier in runs:
        rows = [row | {"split": "train" if n in trained else "test"} for n, row in enumerate(made)]
        rows += [{"question": "More.", "answer": 0, "choices": [0, 1], "split": "validation"}]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        own = {"env.data": tmp_path / f"{name}.jsonl", "train.steps": steps}
        own |= {"train.init_from": tmp_path / earlier} if earlier else {}
        row = lamer_jax.train(load_config("text_tiny", settings | own), tmp_path / name, False)[-1]
        assert row["eval/trained_tasks"] == {"a": 0, "b": 4, "c": 2}[name]
    (tmp_path / "a.jsonl").unlink()
    assert lamer_jax.evaluate(None, tmp_path / "c", progress=False)["eval/trained_tasks"] is None
