"""GEM and TextArena, against the packages played directly. Nothing may be downloaded."""

import importlib.util
import itertools
import random
import re
import subprocess
import sys

import numpy as np
import pytest

from envs_jax.host.pool import Pool
from envs_jax.host.serving import Request
from envs_jax.host.suites import Gem, TextArena
from lamer_jax import LamerError, evaluate, load_config

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ("gem", "textarena"))),
        reason="needs the extras `gem` and `textarena`",
    ),
]
IDS = [(Gem, f"game:{name}-v0-easy") for name in Gem.games] + [
    (Gem, "game:GuessTheNumber-v0-random")
]
IDS += [
    (TextArena, f"{name}-v0")
    for name in TextArena.games
    if name not in ("2048", "Minesweeper", "PegJump")
]
IDS += [(TextArena, "2048-v0-ultra-easy"), (TextArena, "Minesweeper-v0-small")]
WORDS = ["".join(each) for size in (3, 5) for each in itertools.product("abet", repeat=size)][::9]


@pytest.fixture(autouse=True)
def nltk(tmp_path, monkeypatch):
    """With a made-up word list, and a tagger for which every word is a noun."""
    import nltk

    words, tagger = tmp_path / "corpora/words", tmp_path / "taggers/averaged_perceptron_tagger_eng"
    for folder in (words, tagger):
        folder.mkdir(parents=True)
    for name in ("en", "en-basic"):
        (words / name).write_text("\n".join(WORDS))
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    monkeypatch.setattr(nltk, "pos_tag", lambda words: [(word, "NN") for word in words])
    monkeypatch.setattr(nltk, "download", lambda *_, **__: None)
    return nltk


def solved(game):
    """Each game's goal, read off its state and not off its words or rewards."""
    name, state = type(game).__name__, getattr(game, "state", None)
    own = vars(game) | (state.game_state if state else {})
    if name == "MinesweeperEnv":
        cells = zip(itertools.chain(*game.grid), itertools.chain(*game.revealed), strict=True)
        flagged = state or np.array_equal(game.flags, np.array(game.grid) == -1)  # GEM asks that.
        return bool(flagged) and all(shown for cell, shown in cells if cell != -1)
    if name == "GuessTheNumberEnv":
        return game.game_number in own.get("previous_guesses", own.get("guessed_numbers"))
    if name == "FrozenLakeEnv":
        return tuple(own["player_pos"]) == tuple(own["goal_pos"])
    if name == "Game2048Env":
        return np.max(own["board"]) >= game.target_tile
    return None


def direct(suite, game, seed, first, choose):
    """Plays the package's own game. Returns the actions, and each one's (reward, done, won)."""
    np.random.seed(seed)
    game.reset(seed) if suite is Gem else game.reset(num_players=1, seed=seed)

    def step(action):
        if suite is Gem:
            text, reward, ended, cut, _ = game.step("\\boxed{" + action + "}")
            return reward, ended or cut, "congratulations" in text.lower()
        done, _ = game.step(f"[{action}]")
        reward = game.close()[0][0] if done else 0
        return reward, done, reward == 1

    if first and step(first)[1]:
        return [], []
    actions, results = [], []
    while len(actions) < 24 and not (results and results[-1][1]):
        actions.append(choose(game))
        results.append(step(actions[-1]))
        assert solved(game) in (None, results[-1][2]) or actions[-1].startswith("flag")
    return actions, results


@pytest.mark.parametrize(("suite", "id"), IDS, ids=[id for _, id in IDS])
def test_rewards_and_wins_are_the_packages_in_1_lane_and_in_16(suite, id):
    env, rng, package = suite(id), random.Random(0), __import__(suite.package)
    game, row = package.make(id + "-raw" * (suite is TextArena)), env._row

    def cells(command, mask):
        return [f"{command} {row} {column}".strip() for row, column in np.argwhere(mask)]

    def choose(game):
        if rng.random() < 0.03:
            return rng.choice(["", "what?"])
        if row.first_click and rng.random() < 0.9:
            mines = np.array(game.grid) == -1
            good = cells("flag", mines & ~np.array(game.flags)) if suite is Gem else []
            good += cells("reveal" * (suite is Gem), ~mines & ~np.array(game.revealed))
            return (good or [""])[0]
        return " ".join(str(rng.choice(each)) for each in row.words(game))

    expected = {}
    for seed in itertools.count():
        clicks = random.Random(f"{seed} 0")
        first = row.first_click and env.random_action(None, clicks)
        if (played := direct(suite, game, seed, first, choose))[0]:
            expected[seed] = played
        if len(expected) == 100:
            break
    if row.first_click or "GuessTheNumber" in id:
        assert 0 < sum(results[-1][2] for _, results in expected.values()) < 100

    random.seed(7)
    for lanes in (1, 16):
        pool = Pool(f"envs_jax.host.suites:{suite.__name__}", {"id": id}, 0, 600)
        for tasks in (list(expected)[i : i + lanes] for i in range(0, 100, lanes)):
            for turn in range(25):
                playing = [(i, t) for i, t in enumerate(tasks) if turn <= len(expected[t][0])]
                answers = pool.play([Request(i, t, expected[t][0][:turn]) for i, t in playing])
                for (_, task), seen in zip(playing, answers, strict=True):
                    wanted = expected[task][1][turn - 1] if turn else (0, False, False)
                    assert (seen.reward, seen.done, seen.won) == wanted
                    assert not re.search(r"boxed|brackets(?! \[ \])", seen.text)
        pool.close()
    assert random.random() == random.Random(7).random()


def test_tasks_that_cannot_be_won_are_left_out():
    assert len(Gem("game:FifteenPuzzle-v0-easy").tasks("all")) == 11
    assert len(Gem("game:FifteenPuzzle-v0-easy", version=1).tasks("all")) == 24
    for suite, id in ((Gem, "game:FifteenPuzzle-v0-hard"), (TextArena, "PegJump-v0")):
        with pytest.raises(ValueError, match="none of its tasks is known to have a win"):
            suite(id).tasks("test")


@pytest.mark.parametrize(
    ("suite", "id", "click"),
    [(Gem, "game:Minesweeper-v0-hard", "reveal "), (TextArena, "Minesweeper-v0", "")],
)
def test_the_mines_do_not_depend_on_the_play_and_no_attempt_recalls_another(suite, id, click):
    env, openings, mines = suite(id), set(), set()
    for cell in ("0 0", "7 7", "3 4"):
        openings.add(env.reset(5).text)
        env.step(click + cell)
        mines.add(np.argwhere(np.array(env._game.grid) == -1).tobytes())
    assert len(openings) == len(mines) == 1 and all(mines) and "<action>" in openings.pop()


def test_a_near_miss_is_no_win_and_a_loss_does_not_tell_the_answer():
    env = Gem("game:GuessTheNumber-v0", max_turns=1)
    env.reset(3)
    seen = env.step(str(env._game.game_number % 20 + 1))
    assert seen.done and seen.reward > 0.9 and not seen.won
    env = TextArena("GuessTheNumber-v0", max_turns=1, min_number=500, max_number=999)
    assert "[" not in env.reset(3).text
    seen = next(seen for seen in map(env.step, ("500", "501", "502")) if seen.done)
    assert not seen.won and str(env._game.game_number) not in seen.text + seen.echo


def test_a_task_is_a_hidden_game_and_few_are_not_split():
    few, many = Gem("game:GuessTheNumber-v0-easy"), TextArena("Mastermind-v0")
    assert not few.has_splits and len(few.tasks("test")) == 10
    with pytest.raises(ValueError, match="Unknown split"):
        many.tasks("valid")
    codes = []
    for task in (task for split in ("train", "validation", "test") for task in many.tasks(split)):
        many.reset(task)
        codes.append(tuple(many._game.state.game_state["secret_code"]))
    assert sorted(codes) == sorted(itertools.permutations(range(1, 7), 4))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gem", {"env.id": "game:Wordle-v0-easy"}, "python -m nltk.downloader words"),
        ("textarena", {"env.id": "Hangman-v0"}, "python -m nltk.downloader words"),
        ("gem", {"env.id": "math:GSM8K"}, "would download a data set"),
        ("textarena", {"env.id": "GuessWho-v0"}, "calls a model"),
        ("textarena", {"env.id": "Chess-v0"}, "no one-player game"),
        ("gem", {"env.id": "game:Sudoku-v1"}, "closest names are game:Sudoku-v0"),
        ("gem", {"env.id": "game:Sudoku-v0", "env.args": {"size": 4}}, "no argument size"),
        ("gem", {"env.id": "game:GuessTheNumber-v0"}, "Set reply.mask to grammar"),
        ("gem", {}, "needs a game"),
    ],
)
def test_what_cannot_serve_is_refused(nltk, small_folder, name, settings, message):
    nltk.data.path.clear()
    settings = settings | {"env.name": name, "env.reward": "sparse", "model.name": small_folder}
    with pytest.raises(LamerError, match=message):
        evaluate(load_config("minesweeper_smol", settings))


def test_feedback_reaches_later_turns_and_attempts_whatever_the_windows(small_folder):
    def bisecting(messages):
        hints = re.findall(r"is (higher|lower) than (\d+)", messages[0]["content"])
        low = max([0] + [int(n) for way, n in hints if way == "higher"])
        high = min([21] + [int(n) for way, n in hints if way == "lower"])
        return f"<action>{(low + high) // 2}</action>"

    settings = {"env.name": "gem", "env.id": "game:GuessTheNumber-v0", "model.name": small_folder}
    settings |= {"trial.turns": 2, "trial.memory": "trajectories", "eval.tasks": 20}
    row = evaluate(load_config("minesweeper_smol", settings), policy=bisecting)
    assert [row[f"eval/pass@{k}"] for k in (1, 2, 3)] == [3 / 20, 15 / 20, 1]
    assert row["eval/distinct_tasks"] == 20 and row["eval/trimmed_pages"] == 0


def test_opening_a_suite_leaves_logging_alone():
    code = "from envs_jax.host.suites import Gem; import logging; Gem('game:Sudoku-v0-easy')"
    subprocess.run([sys.executable, "-c", f"{code}; assert not logging.root.handlers"], check=True)
