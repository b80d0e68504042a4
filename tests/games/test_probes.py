"""The probes: their optima against values worked out on paper, their words, and their point."""

import csv
import itertools

import jax
import numpy as np
import pytest

from envs_jax import probes
from envs_jax.probes import Lockers, Maze, Signpost
from lamer_jax import LamerError, load_config, train
from lamer_jax.algorithm.environments import open_environment
from lamer_jax.cli.main import main
from lamer_jax.tools.play import ByHand
from tests.helpers import fakes
from tests.helpers.dig import Leaky, dig
from tests.helpers.small_model import english_config


@pytest.mark.parametrize(
    ("game", "best", "myopic", "turning_point"),
    [
        # Looking earns g, and guessing (1 + g + g^2) / 6.
        (Signpost(), [0, 1, 1], [1 / 6, 2 / 6, 3 / 6], (5 - 21**0.5) / 2),
        # One clue and two guesses earn (g + g^2) / 3, and guessing (1 + g + g^2) / 9.
        (Lockers(), [0, 0, 1], [1 / 9, 2 / 9, 3 / 9], (3**0.5 - 1) / 2),
        (Maze(), [0, 1, 1], [1 / 8, 2 / 8, 3 / 8], (7 - 45**0.5) / 2),
    ],
)
def test_the_optima_worked_out_on_paper(game, best, myopic, turning_point):
    np.testing.assert_allclose([probes.best(game), probes.myopic(game)], [best, myopic])
    assert probes.turning_point(game) == pytest.approx(turning_point, abs=2e-6)
    assert probes.turning_point(game, attempts=1) is None


@pytest.mark.parametrize(
    ("game", "best"),
    [
        (Signpost(doors=9), [0, 1, 1]),
        # After the sign, two attempts are left for the doors that it names.
        (Signpost(sign_doors=2), [0, 1 / 2, 1]),
        (Signpost(sign_doors=3), [0, 1 / 3, 2 / 3]),
    ],
)
def test_the_optima_of_other_signposts(game, best):
    np.testing.assert_allclose(probes.best(game), best)
    np.testing.assert_allclose(probes.myopic(game), np.arange(1, 4) / game.doors)


def test_a_sign_that_names_several_doors_does_not_tell_which_is_right():
    game = Signpost(sign_doors=3)
    starts = jax.vmap(game.reset)(jax.random.split(jax.random.key(0), 3000))
    read, _ = jax.vmap(game.step, (0, None))(starts, game.action_names.index("sign"))
    is_right = np.asarray(read.told == read.answer)
    assert (is_right.sum(-1) == 1).all() and read.done.all()
    np.testing.assert_allclose(is_right.mean(0), 1 / 3, atol=0.03)


def test_another_signpost_is_described_in_english(small_folder):
    settings = {"env.name": "signpost", "env.size": 6, "env.mines": 3, "reply.max_tokens": 24}
    settings |= {"env.doors": 4, "env.sign_doors": 2, "trial.memory": "trajectories"}
    with ByHand(english_config(small_folder, settings), 1) as game:
        assert "one of four doors" in game.prompt and "names two doors, one of" in game.prompt
        *_, first, second = game.reply("sign").after.split()
        assert f" sign says {first} or {second}\n" in game.prompt


def test_doors_that_form_no_equal_groups_are_refused():
    with pytest.raises(LamerError, match=r"sign_doors is 4.*Choose from 1, 2, 3\."):
        open_environment(load_config("signpost_tiny", {"env.sign_doors": 4}))


def test_between_two_discounts_one_clue_of_the_lockers_is_enough():
    """Both clues earn g^2, which is more from g = 1/2 on."""
    found = [probes.best(Lockers(), gamma=gamma) for gamma in (0.49, 0.51)]
    np.testing.assert_allclose(found, [[0, 1 / 3, 2 / 3], [0, 0, 1]])


@pytest.mark.parametrize("game", [Signpost(), Signpost(doors=9), Lockers(), Maze()])
def test_splits_share_no_options_and_in_each_no_answer_is_likelier(game):
    keys, seen = jax.random.split(jax.random.key(0), 4000), []
    for split in ("train", "validation", "test"):
        states = jax.device_get(jax.vmap(lambda key, split=split: game.reset(key, split))(keys))
        seen.append({options.tobytes() for options in states.options})
        right = states.options == states.answer[..., None]
        assert (right.sum(-1) == 1).all() and len(seen[-1]) > 10
        np.testing.assert_allclose(right.mean(0), 1 / game.shown, atol=0.03)
    assert not any(a & b for a, b in itertools.combinations(seen, 2))


@pytest.mark.parametrize(
    ("name", "looks", "heard"),
    [
        pytest.param("signpost", ["sign"], " sign says {}\n", marks=pytest.mark.slow),
        pytest.param("lockers", ["row", "column"], " column is {1}\n", marks=pytest.mark.slow),
        ("maze", ["cellar", "desk"], " desk has a map: {}, {}, {}\n"),
    ],
)
def test_a_person_who_follows_what_the_prompt_tells_wins(small_folder, name, looks, heard):
    settings = {"env.name": name, "env.size": 6, "env.mines": 3, "trial.memory": "trajectories"}
    with ByHand(english_config(small_folder, settings | {"reply.max_tokens": 24}), 2) as game:
        told = [game.reply(action).after.split() for action in looks]
        parts = {"signpost": 1, "lockers": 2, "maze": 3}[name]
        answer = [told[0][-2], told[1][-1]] if name == "lockers" else told[-1][-parts:]
        assert heard.format(*answer) in game.prompt
        for action in ["".join(answer)] if name == "lockers" else answer:
            assert not game.done and action in game.actions
            game.reply(action)
        assert game.transcript.won_in == 2 + (name == "lockers")


def test_too_few_turns_are_refused():
    with pytest.raises(LamerError, match=r"Set trial\.turns to 3"):
        open_environment(load_config("maze_tiny", {"trial.turns": 2}))


class Few(Leaky):
    has_splits = False


@pytest.mark.slow
def test_a_game_with_no_splits_trains_and_is_not_called_held_out(tmp_path, capsys):
    rows = train(dig(Few, **{"train.steps": 2, "eval.tasks": 64}), tmp_path)
    said = capsys.readouterr().err
    assert rows[-1]["eval/trained_tasks"] > 0 and "Not held out" in said and "held-out" not in said


@pytest.mark.slow
def test_the_study_sets_each_run_against_the_optima(tmp_path, monkeypatch, capsys):
    fakes.install(monkeypatch)
    flags = ["--config.train.steps=1", "--config.eval.tasks=256", "--config.log.report=false"]
    flags += ["--seeds=0", "--methods=lamer", f"--out={tmp_path}"]
    assert main(["study", "exploration", "--config=signpost_tiny", *flags]) == 0
    text = capsys.readouterr().out
    with open(tmp_path / "exploration.csv") as file:
        score = float(next(csv.DictReader(file))["eval/pass@3"])
    assert f"| {200 * (score - 0.5):.0f} |" in text and "at gamma_traj 0.209" in text
    assert "| myopic | 50.0 |" in text and len(list((tmp_path / "runs").iterdir())) == 5
    assert main(["study", "exploration", "--config=sokoban_tiny", *flags]) == 2


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.ci
def test_credit_across_attempts_teaches_to_read_the_sign(tmp_path):
    """Without it, no policy that is paid for each attempt has cause to pass 0.5."""
    scores = {}
    for method in ("lamer", "memory_rl"):
        config = load_config("signpost_tiny", {"method": method, "eval.tasks": 1024})
        scores[method] = train(config, tmp_path / method, progress=False)[-1]["eval/pass@3"]
    assert scores["lamer"] > 0.9 and 0.4 < scores["memory_rl"] < 0.6
