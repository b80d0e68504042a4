"""What holds for every game, and for the wrappers around any game."""

import functools
import os
import subprocess
import sys
import warnings

import chex
import jax
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from envs_jax import AutoReset, MineSweeper, Sokoban, SokobanLevels
from envs_jax.gym import GymEnv
from envs_jax.probes import Lockers, Maze, Probe, Signpost
from tests.helpers.paths import ROOT

LEVELS = [
    ["#####", "#@$.#", "#####"],
    ["######", "#    #", "# $* #", "#+   #", "######"],
    ["######", "#    #", "# $$ #", "#.@ .#", "######"],
    ["######", "#  . #", "# $  #", "#@   #", "######"],
    ["######", "#. ###", "# $ @#", "#    #", "######"],
]
GAMES = {
    "minesweeper": lambda: MineSweeper(reward="shaped"),
    "sokoban": lambda: Sokoban(reward="shaped"),
    "small levels": lambda: SokobanLevels(LEVELS, "shaped"),
    "large levels": lambda: SokobanLevels(LEVELS, "shaped", min_size=11),
    "signpost": Signpost,
    "vague signpost": lambda: Signpost(doors=4, sign_doors=2),
    "lockers": Lockers,
    "maze": Maze,
}
SLOW = ("large levels", "signpost", "vague signpost", "lockers")
KEYS = jax.random.split(jax.random.key(0), 48)


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in GAMES],
)
def game(request):
    return GAMES[request.param]()


@functools.cache
def compiled(game):
    return jax.jit(jax.vmap(game.reset)), jax.jit(jax.vmap(game.step))


def random_actions(game, steps):
    return np.random.default_rng(0).integers(game.num_actions, size=(steps, len(KEYS)))


def take(tree, index):
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)


def test_a_game_traces_once_and_plays_alike_alone_and_in_a_batch(game):
    chex.clear_trace_counter()
    reset, step = compiled(game)
    step_one = jax.jit(chex.assert_max_traces(lambda *args: game.step(*args), 1))
    states, state = reset(KEYS), jax.jit(game.reset)(KEYS[5])
    assert not states.done.any() and not states.won.any()
    for actions in random_actions(game, 8):
        (states, rewards), (state, reward) = step(states, actions), step_one(state, actions[5])
        chex.assert_trees_all_equal(take((states, rewards), 5), (state, reward))
    assert reward.dtype == np.float32 and state.done.dtype == state.won.dtype == bool


def test_legal_actions_change_the_board_and_a_finished_game_stays_as_it_is(game):
    reset, step = compiled(game)
    states, observe, legal = reset(KEYS), jax.vmap(game.observe), jax.vmap(game.legal_actions)
    for actions in random_actions(game, 80):
        (after, rewards), done = step(states, actions), np.asarray(states.done)
        changed = (observe(after) != observe(states)).any((1, 2))
        np.testing.assert_array_equal(changed, legal(states)[np.arange(48), actions] & ~done)
        chex.assert_trees_all_equal(take(after, done), take(states, done))
        assert not take(rewards, done).any() and (after.done | ~after.won).all()
        states = after
    assert done.mean() > 0.9


def test_an_action_out_of_range_changes_nothing(game):
    reset, step = compiled(game)
    states = reset(KEYS)
    for action in (-1, -game.num_actions, game.num_actions, 2**16, 2**31 - 1, -(2**31)):
        chex.assert_trees_all_equal(step(states, np.full(48, action))[0], states)


def test_bare_calls_take_numpy_states_and_compile_once(game, caplog):
    def play(seed):
        state = jax.device_get(game.reset(KEYS[seed]))
        return game.step(state, int(game.legal_actions(state).argmax()))

    play(0)
    with jax.log_compiles():
        play(1)
    assert "Compiling" not in caplog.text


def test_text_and_image_show_each_cell(game):
    state = take(compiled(game)[0](KEYS), 0)
    if isinstance(game, Probe):  # It has no image.
        assert game.render_text(state).split() == [game.marks[x] for x in game.observe(state)[0]]
        return
    board, image = np.asarray(game.observe(state)), np.asarray(jax.jit(game.render_image)(state))
    assert board.dtype == np.int8 and image.dtype == np.uint8
    text = [line.split(":")[1].split() for line in game.render_text(state).split("\n")]
    assert text == [[game.marks[value] for value in row] for row in board]
    tiles = image.reshape(len(board), 24, -1, 24, 3).swapaxes(1, 2)
    pairs = {(board[cell], tiles[cell].tobytes()) for cell in np.ndindex(board.shape)}
    assert len(pairs) == len({tile for _, tile in pairs}) == len(np.unique(board))


def test_auto_reset_replaces_the_games_that_end_and_no_others(game):
    env = AutoReset(game, "all")
    (reset, step), (_, plain_step) = compiled(env), compiled(game)
    states, observe, starts = reset(KEYS), jax.vmap(game.observe), set()
    for actions in random_actions(game, 70):
        expected, expected_rewards = plain_step(states.game, actions)
        states, rewards = step(states, actions)
        ours = rewards, states.done, states.won, states.last_observation
        chex.assert_trees_all_equal(
            ours, (expected_rewards, expected.done, expected.won, observe(expected))
        )
        done = np.asarray(states.done)
        chex.assert_trees_all_equal(take(states.game, ~done), take(expected, ~done))
        assert not states.game.done.any()
        starts |= {board.tobytes() for board in take(observe(states.game), done)}
    assert len(starts) == 5 if isinstance(game, SokobanLevels) else len(starts) > 50


def test_gymnasiums_checker_passes(game):
    env = GymEnv(game, "all", render_mode="ansi" if isinstance(game, Probe) else "rgb_array")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*not having a spec")
        check_env(env)


def test_gymnasium_tells_a_limit_on_moves_from_an_end():
    env = GymEnv(SokobanLevels(LEVELS[:1], max_moves=2), render_mode="ansi")
    assert env.reset(seed=0)[1]["action_mask"].tolist() == [0, 0, 0, 1]
    assert [env.step(0)[1:4] for _ in range(2)] == [(0, False, False), (0, False, True)]
    env.reset()
    assert env.step(3)[1:4] == (10, True, False) and "# _ P √ #" in env.render()


SHARDED = """
import chex, jax, numpy as np
from tests.games.test_contract import GAMES, KEYS, AutoReset

for name in ("minesweeper", "sokoban", "large levels"):
    env = AutoReset(GAMES[name](), "all")

    @jax.vmap
    def play(key):
        actions = jax.random.randint(key, (40,), 0, env.num_actions)
        state, rewards = jax.lax.scan(env.step, env.reset(key), actions)
        return state.game, rewards

    mesh, spec = jax.sharding.Mesh(np.array(jax.devices()), ("x",)), jax.P("x")
    sharded = jax.shard_map(play, mesh=mesh, in_specs=spec, out_specs=spec)
    assert mesh.size == 2
    chex.assert_trees_all_equal(*jax.device_get([jax.jit(f)(KEYS) for f in (play, sharded)]))
"""


@pytest.mark.slow
def test_games_play_alike_under_shard_map():
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", SHARDED], check=True, env=env, cwd=ROOT)


def test_the_games_import_nothing_of_the_trainer():
    code = "import sys, envs_jax; assert not {'lamer_jax', 'flax', 'transformers'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
