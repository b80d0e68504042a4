"""Sokoban against recordings of the authors' code, and on Boxoban's levels."""

import collections
import json

import jax
import numpy as np
import pytest

from envs_jax import Sokoban, SokobanLevels
from envs_jax.players import RandomPlayer, pass_at_k
from envs_jax.sokoban import WALL, read_levels
from lamer_jax.text.sokoban import SokobanText
from lamer_jax.text.wording import Phrasing
from tests.helpers.plain_sokoban import NAMES, Level, xsb

pytestmark = pytest.mark.heavy

COUNT = 10_000


@pytest.fixture(scope="module")
def games(recordings):
    """Each game, with the cases that are its levels."""
    lines = (recordings / "sokoban_transitions.jsonl").read_text("utf-8-sig").splitlines()
    kinds = collections.defaultdict(list)
    for case in map(json.loads, filter(str.strip, lines)):
        kinds[case["size"], case["num_boxes"], case["max_moves"]].append(case)
    assert kinds
    return [
        (SokobanLevels([case["level"] for case in cases], "shaped", max_moves), cases)
        for (_, _, max_moves), cases in kinds.items()
    ]


def test_starts_their_text_and_their_shortest_solutions(games):
    for game, cases in games:
        text = SokobanText(game, 3, 7, Phrasing(reasoning=True, symbolic=False))
        level, solve = jax.jit(game.level), jax.jit(game.solve)
        for i, case in enumerate(cases):
            state = level(i)
            assert game.exact and game.to_level(state) == case["level"]
            assert game.render_text(state) == case["text_rendering"]
            choices = zip(text.observation_slots, text.observe(state).tolist(), strict=True)
            assert "".join(slot[i] for slot, i in choices) == case["text_rendering"] + "\n"
            assert solve(state)[1] == len(case["shortest_solution"])


def test_transitions(games):
    for game, cases in games:
        level, step = jax.jit(game.level), jax.jit(game.step)
        for i, case in enumerate(cases):
            for sequence in case["sequences"]:
                state = level(i)
                for recorded in sequence["steps"]:
                    state, reward = step(state, "udlr".index(recorded["move"]))
                    assert game.to_level(state) == recorded["board"]
                    assert float(reward) == pytest.approx(recorded["reward"], abs=1e-6)
                    assert (state.done, state.won) == (recorded["done"], recorded["won"])


@pytest.mark.slow
@pytest.mark.parametrize(("boxes", "name"), [(2, "two_boxes"), (3, "three_boxes")])
def test_generated_levels_are_like_the_authors(recordings, boxes, name):
    stats = json.loads((recordings / "sokoban_level_stats.json").read_text())[name]
    game = Sokoban(boxes=boxes)

    @jax.jit
    @jax.vmap
    def generate(key):
        state = game.reset(key, "all")
        return game.observe(state), game.solve(state)[1]

    keys = jax.random.split(jax.random.key(0), COUNT).reshape(-1, 500)
    boards, lengths = map(np.concatenate, zip(*map(generate, keys), strict=True))
    for board, length in zip(boards[::20], lengths[::20], strict=True):
        level = Level(xsb(board))
        assert level.distance(level.start) == length
    assert lengths.min() >= 5 and lengths.max() <= 21
    floor = (boards != WALL).sum((1, 2))
    random = pass_at_k(RandomPlayer(game, False), keys[0, 0], steps=21, trials=COUNT, split="all")
    print(f"\n{boxes} boxes: solution {lengths.mean():.2f}, floor {floor.mean():.2f}, {random=}")
    for ours, key in ((lengths, "shortest_solution_length"), (floor, "floor_cell_count")):
        assert ours.mean() == pytest.approx(stats[f"{key}_mean"], rel=0.1)
        theirs = np.repeat(*np.array(list(stats[f"{key}_histogram"].items()), int).T)
        assert max(abs((ours <= k).mean() - (theirs <= k).mean()) for k in range(22)) < 0.12
    assert random[2] == pytest.approx(stats["uniform_random_policy"]["pass_at_3"], abs=0.015)


def test_every_boxoban_level_loads_and_plays(recordings):
    path = recordings.parent / "sokoban" / "boxoban_hard_000.txt"
    rows = [line for line in path.read_text().splitlines() if line.startswith("#")]
    assert read_levels(path) == [rows[i : i + 10] for i in range(0, 10_000, 10)]
    game = SokobanLevels(path, max_moves=120)
    assert len(game) == 1000 and not game.exact
    levels = [Level(rows) for rows in read_levels(path)]
    positions = [level.start for level in levels]
    states, step = jax.vmap(game.level)(np.arange(1000)), jax.jit(jax.vmap(game.step))
    for actions in np.random.default_rng(0).integers(4, size=(60, 1000)):
        for i in np.flatnonzero(~states.done):
            positions[i] = levels[i].move(positions[i], NAMES[actions[i]])
        states, _ = step(states, actions)
    boards, done = jax.device_get((jax.vmap(game.observe)(states), states.done))
    for level, position, board, over in zip(levels, positions, boards, done, strict=True):
        assert Level(xsb(board)).start == position
        assert over or not level.cornered(position)
    assert 0.05 < done.mean() < 0.95
