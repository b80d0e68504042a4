"""Evaluation's measures of exploration, lent memories and scripted players."""

import collections
import json
import re

import jax
import numpy as np
import pytest
import scipy.stats

from envs_jax import MineSweeper, Sokoban
from lamer_jax import LamerError, evaluate, load_config
from lamer_jax.algorithm.build import assemble
from lamer_jax.algorithm.environments import open_environment
from lamer_jax.cli.main import main
from lamer_jax.config import EvalConfig
from lamer_jax.evaluation import held_out as evaluation
from lamer_jax.evaluation.exploration import scores
from lamer_jax.evaluation.players import ModelPlayer
from lamer_jax.rollout.attempts import Attempts
from lamer_jax.tasks.seeds import eval_tasks_key
from lamer_jax.text import game_dialogue
from tests.helpers import plain
from tests.helpers.algorithms import (
    first_params,
    key_of,
    only_env,
)
from tests.helpers.text_envs import COUNTER


def test_the_measures_worked_out_on_paper():
    paths = [[1, 1, 2], [1, 3, 0], [2, 4, 2], [5, 0, 0], *[[7, 8, 9]] * 3, [0, 0, 0]]
    mistakes = [[6, 6, 7], [6, 0, 0], [0, 7, 7], [0, 0, 0], *[[0, 0, 0]] * 4]
    won = np.zeros((8, 3), bool)
    won[1, 1] = won[3, 0] = True
    attempts, settings = (
        Attempts(won, np.array(paths), np.array(mistakes), 0 * won),
        EvalConfig(trials_per_task=4),
    )
    row, outcomes = scores({}, attempts, np.repeat([9, 5], 4), settings)
    figures = {name.removeprefix("eval/"): value for name, value in row.items()}
    assert (outcomes.trials.tolist(), outcomes.wins.tolist()) == ([3, 4], [[0, 0, 0], [1, 2, 2]])
    assert figures["diversity"] == pytest.approx((1.5 + 0) / 2)
    assert figures["repeated_mistakes"] == 2 / 4 and figures["repeated_attempts"] == 2 / 11
    assert figures["pass_low@2"] < 2 / 7 < figures["pass_high@2"]


SMALL = {"env.size": 4, "env.mines": 2, "trial.turns": 3, "eval.tasks": 21}
SMALL |= {"eval.trials_per_task": 3, "train.tasks": 2, "rollout.lanes": 8}


@pytest.fixture(scope="module")
def evaluated():
    """For a kind of memory: the metrics, and the attempt, prompt and reply of every step."""
    algorithm = assemble(load_config("minesweeper_tiny", SMALL))
    model, env = first_params(algorithm), only_env(algorithm)
    words = env.dialogue.vocabulary

    def read(trial):
        for step in map(trial._make, zip(*(x[0, trial.live[0]] for x in trial), strict=True)):
            cut, end = step.prompt_length, step.prompt_length + step.reply_length
            yield step.attempt, words.decode(step.tokens[:cut]), words.decode(step.tokens[cut:end])

    def run(memory):
        played = []

        def keep(env, trials, step, first):
            played.extend(list(read(trials._make(one))) for one in zip(*trials, strict=True))

        env.config = load_config("minesweeper_tiny", SMALL | {"eval.memory": memory})
        player = ModelPlayer(model, key_of(algorithm))
        return evaluation.held_out(env, player, 0, False, print, [], keep)[0].metrics, played

    return run


def boards(config, tasks):
    game = MineSweeper(config.env.size, config.env.mines)
    keys = game_dialogue.task_keys(eval_tasks_key(config.eval), np.arange(tasks))
    return [plain.Board.of(game.reset(key, "test")) for key in keys]


@pytest.mark.slow
@pytest.mark.ci
def test_the_measures_of_a_rollout_follow_from_its_text(evaluated):
    row, trials = evaluated("own")
    starts, firsts = (
        boards(load_config("minesweeper_tiny", SMALL), 21),
        collections.defaultdict(list),
    )
    mistakes, repeats = [], []
    for number, steps in enumerate(trials):
        attempts = [
            tuple(
                plain.parse_action(reply)
                for n, _, reply in steps
                if n == k and "<action>" in reply[:8]
            )
            for k in range(steps[-1][0] + 1)
        ]
        firsts[number // 3].append(attempts[0])
        for k, clicks in enumerate(attempts[1:], 1):
            repeats.append(clicks in attempts[:k])
            if known := {earlier[-1] for earlier in attempts[:k]} & starts[number // 3].mines:
                mistakes.append(clicks[-1] in known)
    entropies = [
        scipy.stats.entropy([*collections.Counter(x).values()], base=2) for x in firsts.values()
    ]
    assert len(trials) == row["eval/trials"] == 63 and any(repeats) and any(mistakes)
    assert row["eval/repeated_mistakes"] == pytest.approx(np.mean(mistakes))
    assert row["eval/repeated_attempts"] == pytest.approx(np.mean(repeats))
    assert row["eval/diversity"] == pytest.approx(np.mean(entropies)) and min(entropies) < 1
    layouts = {frozenset(start.mines) for start in starts}
    assert row["eval/distinct_tasks"] == len(layouts) < 21 and row["eval/trained_tasks"] == 0
    assert row["eval/attempts"] == pytest.approx(1 + len(repeats) / 63)


def parts(prompt):
    """The opening and the memory."""
    return re.match(r"start:([^\n]*)(.*)\nnow:", prompt, re.DOTALL).groups()


def memories(steps):
    return {n: parts(prompt)[1] for n, prompt, _ in steps if n and prompt.endswith("act:")}


@pytest.mark.slow
def test_memory_is_blanked_or_swapped_and_nothing_else_changes(evaluated):
    (_, own), (_, blank), (row, swapped) = map(evaluated, ("own", "blank", "swapped"))
    lenders = collections.defaultdict(set)
    for steps in own:
        for n, memory in memories(steps).items():
            assert memory.count("earlier:") == n
            lenders[memory].add(parts(steps[0][1])[0])
    for ours, blanked, borrowed in zip(own, blank, swapped, strict=True):
        first = [[step for step in steps if step[0] == 0] for steps in (ours, blanked, borrowed)]
        assert first[0] == first[1] == first[2]
        assert set(memories(blanked).values()) <= {""}
        for n, memory in memories(borrowed).items():
            assert memory.count("earlier:") == n and lenders[memory] - {parts(ours[0][1])[0]}
    assert len({memories(steps).get(2) for steps in swapped}) > 10 and not row["eval/short_swaps"]


def test_a_sokoban_mistake_is_where_the_boxes_stand_at_a_dead_end():
    text = open_environment(
        load_config("sokoban_tiny", {"env.max_moves": 12, "env.max_solution": 12})
    ).text
    game, keys = text.game, jax.random.split(jax.random.key(0), 200)
    start = game.reset(keys[0])
    assert isinstance(game, Sokoban)

    @jax.jit
    @jax.vmap
    def play(key):
        state = jax.lax.scan(game.step, start, jax.random.randint(key, (12,), 0, 4))[0]
        return state, game_dialogue.mistake(text, state)

    states, mistakes = jax.device_get(play(keys))
    lost = ~states.won & ~states.timed_out
    boxes = [np.isin(board, (2, 3)).tobytes() for board in states.board[lost]]
    np.testing.assert_array_equal(mistakes != 0, lost)
    assert len(set(zip(boxes, mistakes[lost], strict=True))) == len(set(boxes)) > 1
    assert len(set(mistakes[lost])) == len(set(boxes)) and not lost.all()


@pytest.mark.slow
def test_scripted_players_meet_the_models_tasks(capsys):
    """With one click, a random player wins by the share of the closed cells that would."""
    settings = {"env.size": 4, "env.mines": 1, "trial.turns": 1, "eval.tasks": 3}
    config = load_config("minesweeper_tiny", settings | {"eval.trials_per_task": 1000})
    chances = []
    for board in boards(config, 3):
        after = [(board.copy(), cell) for cell in board.cells - board.opened]
        chances.append(np.mean([copy.click(cell) > 0 for copy, cell in after]))
    row = evaluate(config, player="RandomPlayer")
    for k in (1, 2, 3):
        assert row[f"eval/pass@{k}"] == pytest.approx(
            1 - np.mean((1 - np.array(chances)) ** k), abs=0.03
        )
    assert row["eval/repeated_mistakes"] > 0

    assert main(["eval", "--config=minesweeper_tiny", "--player=MineAvoider"]) == 0
    assert json.loads(capsys.readouterr().out)["eval/repeated_mistakes"] == 0
    with pytest.raises(LamerError, match="Choose from RandomPlayer, OptimalPlayer"):
        evaluate(load_config("sokoban_tiny"), player="MineAvoider")


@pytest.mark.slow
def test_a_random_player_of_a_text_environment():
    config = load_config("minesweeper_tiny", COUNTER | {"eval.trials_per_task": 500})
    row = evaluate(config, player="RandomPlayer")
    measured = [
        row[f"eval/{name}"] for name in ("pass@1", "pass@2", "repeated_attempts", "diversity")
    ]
    assert measured == pytest.approx([1 / 4, 7 / 16, 1 / 4, 2], abs=0.035)
