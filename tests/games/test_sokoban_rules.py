"""Sokoban's rules, its search and its generator."""

import itertools
import random

import jax
import numpy as np
import pytest

from envs_jax import Sokoban, SokobanLevels
from envs_jax.sokoban import BOX, FLOOR, PLAYER, TARGET, WALL, generator
from tests.helpers.plain_sokoban import NAMES, Level, xsb

SPLITS = ("train", "validation", "test")


def generate(game, count, split="train"):
    keys = jax.random.split(jax.random.key(0), count)
    states = jax.jit(jax.vmap(lambda key: game.reset(key, split)))(keys)
    return states, levels_of(game, states)


def levels_of(game, states):
    return [Level(xsb(board)) for board in np.asarray(jax.vmap(game.observe)(states))]


def layout(level):
    top, left = map(min, zip(*level.floor, strict=True))
    return frozenset((r - top, c - left, (r, c) in level.targets) for r, c in level.floor)


@pytest.mark.parametrize(
    ("size", "boxes"),
    [(6, 2)]
    + [
        pytest.param(*shape, marks=pytest.mark.slow)
        for shape in [(5, 1), (6, 1), (6, 3), (6, 4), (6, 5), (8, 2), (10, 2)]
    ],
)
def test_a_generated_level_is_in_bounds_and_its_solution_is_shortest(size, boxes):
    game = Sokoban(size, boxes)
    states, levels = generate(game, 12)
    solutions, lengths = jax.device_get(jax.jit(jax.vmap(game.solve))(states))
    assert not states.done.any() and len({(layout(v), v.start) for v in levels}) > 8
    for level, solution, length in zip(levels, solutions, lengths, strict=True):
        position = level.start
        assert len(position[1]) == len(level.targets) == boxes and not position[1] & level.targets
        assert all(0 < n < size - 1 for cell in level.floor for n in cell)
        assert 5 <= length <= 21 and length == level.distance(position)
        for move in solution[:length]:
            position = level.move(position, NAMES[move])
        assert position[1] == level.targets and (solution[length:] == -1).all()


@pytest.mark.parametrize(
    ("size", "boxes", "reward"),
    [(6, 2, "shaped"), pytest.param(8, 2, "sparse", marks=pytest.mark.slow)],
)
def test_random_play_follows_the_plain_rules(size, boxes, reward):
    game, rng = Sokoban(size, boxes, reward, max_moves=12, max_solution=6), random.Random(0)
    states, levels = generate(game, 150)
    solutions = np.asarray(jax.jit(jax.vmap(game.solve))(states)[0])
    played = [[level.start, 0, None] for level in levels]  # position, moves, how it ended
    step = jax.jit(jax.vmap(game.step))
    for turn in range(22):
        actions = [
            int(solutions[i, turn % 12]) if i % 10 == 0 else rng.randrange(-1, 5)
            for i in range(150)
        ]
        states, rewards = jax.device_get(step(states, np.array(actions)))
        legal = np.asarray(jax.vmap(game.legal_actions)(states))
        for i, (level, ours) in enumerate(zip(levels, levels_of(game, states), strict=True)):
            before, moves, end = played[i]
            after, expected = before, 0 if end else -0.1
            if not end and actions[i] in range(4):
                after, moves = level.move(before, NAMES[actions[i]]), moves + 1
                expected += len(after[1] & level.targets) - len(before[1] & level.targets)
                left = level.distance(after) if after[1] != before[1] else 1
                end = {0: "won", None: "dead"}.get(left, "limit" if moves == 12 else None)
            won_now = end == "won" and not played[i][2]
            played[i] = after, moves, end
            assert ours.start == after and layout(ours) == layout(level)
            assert rewards[i] == pytest.approx(10 * won_now + expected * (reward == "shaped"))
            flags = states.done[i], states.won[i], states.timed_out[i]
            assert flags == (end is not None, end == "won", end == "limit")
            assert legal[i].tolist() == [level.move(after, name) != after for name in NAMES]
    assert {"won", "dead", "limit"} <= {end for _, _, end in played}


def test_splits_share_no_layout_and_a_level_keeps_its_split_in_a_file():
    drawn = [generate(Sokoban(), 1500, split)[1] for split in SPLITS]
    for one, other in itertools.combinations(drawn, 2):
        assert not {*map(layout, one)} & {*map(layout, other)}
    listed = SokobanLevels([v.rows(v.start) for levels in drawn for v in levels[:50]], min_size=7)
    for i, split in enumerate(SPLITS):
        assert listed.indices(split).tolist() == list(range(50 * i, 50 * i + 50))


def test_a_level_depends_on_its_key_and_not_on_the_batch():
    game, keys = Sokoban(), jax.random.split(jax.random.key(3), (2, 300))
    nested = jax.jit(jax.vmap(jax.vmap(game.reset)))(keys)
    reset = jax.jit(game.reset)
    for where in ((0, 0), (0, 299), (1, 17), (1, 299)):
        np.testing.assert_array_equal(reset(keys[where]).board, nested.board[where])


def test_a_generator_out_of_draws_still_gives_a_good_level(monkeypatch, retraced):
    def one_try(*args, tries, **kwargs):
        return first_success(*args, tries=1, **kwargs)

    first_success = generator.first_success
    monkeypatch.setattr(generator, "first_success", one_try)
    _, levels = generate(Sokoban(min_solution=18), 40, "test")
    assert len({(layout(level), level.start) for level in levels}) < 40
    assert all(18 <= level.distance(level.start) <= 21 for level in levels)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": 4}, "use 5 to 10"),
        ({"size": 11}, "use 5 to 10"),
        ({"boxes": 0}, "use 1 to 7"),
        ({"size": 10, "boxes": 4}, "use 1 to 3"),
        ({"min_solution": 9, "max_solution": 8}, "impossible"),
        ({"max_moves": 20}, "impossible"),
        ({"reward": "dense"}, "sparse or shaped"),
        ({"size": 5, "boxes": 1, "min_solution": 20}, "too rare: .* gave only 0 for"),
        ({"min_solution": 1, "max_solution": 1}, "too rare: .* gave only 0 for"),
    ],
)
def test_impossible_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        Sokoban(**settings)


def test_the_frozen_box_test_is_sound_and_finds_every_corner():
    small = generate(Sokoban(boxes=3), 300)[1]
    game = SokobanLevels([level.rows(level.start) for level in small], max_moves=999, min_size=11)
    assert not game.exact
    states, step = jax.vmap(game.level)(np.arange(300)), jax.jit(jax.vmap(game.step))
    for actions in np.random.default_rng(0).integers(4, size=(60, 300)):
        states, _ = step(states, actions)
    dead, kinds = np.asarray(states.done & ~states.won), set()
    for level, is_dead in zip(levels_of(game, states), dead, strict=True):
        assert is_dead or not level.cornered(level.start)
        assert not is_dead or level.distance(level.start) is None
        kinds.add((is_dead, level.cornered(level.start)))
    assert (True, False) in kinds  # held by other boxes
    with pytest.raises(ValueError, match="too large to solve"):
        game.solve(game.level(0))


def test_a_push_in_a_crowded_room_is_a_dead_end_just_when_it_freezes_a_box_nearby():
    game = SokobanLevels([["#####", "#@$.#", "#####"]], min_size=11)
    rng, count = np.random.default_rng(0), 3000
    boards = np.full((count, 11, 11), WALL, np.int8)
    contents = [FLOOR, TARGET, BOX, BOX + TARGET, WALL]
    boards[:, 1:-1, 1:-1] = rng.choice(contents, (count, 9, 9), p=[0.4, 0.1, 0.15, 0.2, 0.15])
    rows, cols = rng.integers(1, 10, (2, count))
    boards[np.arange(count), rows, cols] = PLAYER
    actions = rng.integers(4, size=count)
    step = jax.jit(jax.vmap(lambda board, action: game.step(game._begin(board.ravel()), action)))
    states, _ = jax.device_get(step(boards, actions))
    for board, action, after, done in zip(boards, actions, states.board, states.done, strict=True):
        level = Level(xsb(board))
        position = level.move(level.start, NAMES[action])
        assert xsb(after.reshape(11, 11)) == level.rows(position)
        assert done == any(level.frozen_near(position, box) for box in position[1] - level.start[1])
    assert states.done.sum() > 100


def test_levels_of_different_sizes_and_numbers_of_boxes_are_solved_exactly():
    rows = [
        ["#####", "#@$.#", "#####"],
        ["######", "#    #", "# $* #", "#+   #", "######"],
        ["####", "#. ###", "#*$ @#", "#    #", "# $. #", "######"],
    ]
    game = SokobanLevels(rows)
    assert game.exact and game.shape == (6, 6)
    for i, level in enumerate(map(Level, rows)):
        assert game.solve(game.level(i))[1] == level.distance(level.start)
