"""Demonstrations against the games' rules, and imitation against a plain cross-entropy."""

import json
import re

import jax
import numpy as np
import pytest

from envs_jax import players
from envs_jax.sokoban import MOVES
from lamer_jax import LamerError, Run, evaluate, load_config, train
from lamer_jax.algorithm.build import assemble
from lamer_jax.config.overrides import with_overrides
from lamer_jax.evaluation import transcripts
from lamer_jax.rollout.scripted import Script
from lamer_jax.storage.workdir import Workdir
from lamer_jax.training import warm_start
from lamer_jax.training.saved_trials import SavedTrials
from tests.helpers.algorithms import (
    batch_at,
    first_params,
    only_env,
)
from tests.helpers.commands import stored, untimed
from tests.helpers.small_model import english_config

SMALL = {"train.tasks": 2, "train.steps": 2, "eval.tasks": 64, "checkpoint.every": 1}
SMALL |= {"train.warm_start.steps": 40, "loss.kl_weight": 0.1, "checkpoint.keep": 3}


def demonstrate(config, name, moves, count=24):
    """Each trial's start, and the texts of its prompts and replies."""
    dialogue = only_env(assemble(config)).dialogue
    play = Script(dialogue, getattr(players, name)(dialogue.text.game), moves).demonstrate
    keys = jax.random.split(jax.random.key(0), (2, count))
    starts = jax.jit(dialogue.prepare, static_argnums=1)(keys[0], "train")
    decode = dialogue.vocabulary.decode
    for i, trial in enumerate(
        zip(*jax.device_get(jax.jit(jax.vmap(play))(starts, keys[1])), strict=True)
    ):
        steps = [
            (decode(ids[:p]), decode(ids[p : p + r])) for ids, p, r in zip(*trial, strict=True) if r
        ]
        yield dialogue.text.game, jax.tree.map(lambda x, i=i: x[i], starts), steps


@pytest.mark.parametrize("english", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_avoider_names_the_mine_that_it_hit_and_is_shown_that(small_folder, english):
    settings = {"env.size": 4, "env.mines": 3, "trial.memory": "reflections", "trial.turns": 3}
    config = load_config("minesweeper_tiny", settings)
    if english:
        room = {"reply.reflection_tokens": 64, "reply.max_tokens": 32, "prompt.remark_tokens": 32}
        config = english_config(small_folder, settings | room | {"trial.attempts": 3})
    mines = wins = 0
    for game, start, steps in demonstrate(config, "MineAvoider", 1):
        state, turns, hit, remarks, step = start, 0, set(), [], jax.jit(game.step)
        last = None
        for prompt, reply in steps:
            cell = tuple(map(int, re.findall(r"\d", reply)[:2]))
            assert not state.won
            if state.done or turns == 3:
                assert reply.startswith("<remark>") and cell == last
                assert ("mine" in reply or "*" in reply) == bool(state.done)
                hit |= {cell} if state.done else set()
                state, turns, remarks = start, 0, [*remarks, reply[8:-9]]
            else:
                assert reply == f"<action>{cell}</action>" and cell not in hit
                assert all(f":{chr(10) * english}{remark}" in prompt for remark in remarks)
                state, _ = step(state, (cell[0] - 1) * 4 + cell[1] - 1)
                turns, last = turns + 1, cell
        assert state.won or (len(remarks) == 2 and (state.done or turns == 3))
        mines, wins = mines + len(hit), wins + bool(state.won)
    assert mines > 10 and wins


@pytest.mark.slow
def test_the_optimal_players_turns_are_a_shortest_solution():
    config = load_config("sokoban_tiny", {"trial.memory": "trajectories"})
    step = jax.jit(lambda game, *args: game.step(*args), static_argnums=0)
    for game, state, steps in demonstrate(config, "OptimalPlayer", 3, count=8):
        turns = [reply[8:-9].split(", ") for _, reply in steps]
        assert all(len(turn) == 3 for turn in turns[:-1])
        for move in (move for turn in turns for move in turn):
            assert not state.done
            state, _ = step(game, state, MOVES.index(move))
        assert state.won


@pytest.mark.slow
def test_the_loss_is_the_cross_entropy_of_the_replies():
    settings = {"train.warm_start.steps": 1, "sampling.temperature": 0.5, "sampling.top_k": 2}
    algorithm = assemble(load_config("minesweeper_reflect", SMALL | settings))
    batch = jax.device_get(warm_start.batches_of(only_env(algorithm))(1))
    tokens, prompt, reply = (x.reshape(-1, *x.shape[3:]) for x in batch)
    model, at = first_params(algorithm), np.arange(tokens.shape[1])
    hidden, _ = model(tokens, np.broadcast_to(at, tokens.shape))
    log_probs = np.asarray(jax.nn.log_softmax(model.head.logits(hidden)))
    surprise = -np.take_along_axis(log_probs[:, :-1], tokens[:, 1:, None], -1)[..., 0]
    replied = (at[1:] >= prompt[:, None]) & (at[1:] < (prompt + reply)[:, None])
    loss = warm_start.first_params(algorithm, False)[1]["warm_start/loss"]
    assert loss == pytest.approx(surprise[replied].mean(), rel=1e-5)


@pytest.mark.slow
def test_step_0_is_the_warm_start_and_the_anchor(tmp_path):
    config, whole, pieces = load_config("minesweeper_reflect", SMALL), *map(tmp_path.joinpath, "ab")
    first, second, _ = train(config, whole, progress=False)
    assert first["warm_start/loss"] < 4 and abs(second["train/kl"]) < 1e-3
    for name, weight in stored(whole, 0).items():
        np.testing.assert_array_equal(stored(whole, 2, "reference")[name], weight)
    assert not any(moment.any() for moment in stored(whole, 0, "adam").values())
    scores = {k: v for k, v in first.items() if k.startswith(("step", "eval/"))}
    assert evaluate(config, progress=False) == evaluate(None, whole, 0, False) == scores

    with Run(config, pieces, progress=False) as run:
        assert run.evaluate({"eval.task_seed": 0}) == scores
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(warm_start, "first_params")  # It is not done again.
        train(config, pieces, progress=False)
    assert untimed(pieces) == untimed(whole)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A batch, and a workdir in which it is logged as training's and as an evaluation's."""
    algorithm = assemble(load_config("minesweeper_tiny", {"train.tasks": 4}))
    trials = jax.device_get(batch_at(algorithm, first_params(algorithm), 1))
    workdir = Workdir(tmp_path_factory.mktemp("saved"))
    workdir.write_trials(1, "train", transcripts.of_training(only_env(algorithm), trials, 1, None))
    workdir.write_trials(1, "eval", transcripts.of_evaluation(only_env(algorithm), trials, 1, 4))
    return algorithm, trials, workdir.path


def read(saved, path, **settings):
    keys = {"train.warm_start.trials": str(path), "train.warm_start.steps": 1} | settings
    config = with_overrides(saved[0].config, keys)
    return SavedTrials(
        str(path), only_env(saved[0]).dialogue, config.env.name, config.train, config.seed
    )


def contexts(trials, where=True):
    live = (trials.reply_length > 0) & where
    steps = zip(
        trials.tokens[live], trials.prompt_length[live], trials.reply_length[live], strict=True
    )
    return sorted((*ids[: p + r].tolist(), p) for ids, p, r in steps)


def test_without_later_turns_saved_trials_give_first_attempts_and_reflections(saved):
    _, trials, workdir = saved
    wanted = (trials.attempt == 0) | trials.reflection
    examples = read(saved, workdir, **{"train.warm_start.later_turns": False}).batch(1)
    assert contexts(examples) == contexts(trials, wanted) != contexts(trials)


def test_without_later_turns_a_player_shows_first_attempts_and_reflections():
    settings = {"train.warm_start.player": "RandomPlayer", "train.warm_start.steps": 1}
    settings["reply.reflection_tokens"] = 4
    batches = []
    for later_turns in (True, False):
        config = load_config(
            "signpost_tiny", settings | {"train.warm_start.later_turns": later_turns}
        )
        batches.append(jax.device_get(warm_start.batches_of(only_env(assemble(config)))(1)))
    # A trial of Signpost is a turn, a reflection, a turn, a reflection and a turn.
    wanted = np.array([True, True, False, True, False])
    assert contexts(batches[1]) == contexts(batches[0], wanted) != contexts(batches[0])


def test_saved_trials_give_back_the_ids_of_training(saved, tmp_path):
    _, trials, workdir = saved
    assert contexts(read(saved, workdir).batch(1)) == contexts(trials)
    won = trials.won.any(-1, keepdims=True)
    winners = read(saved, workdir, **{"train.warm_start.won_only": True}).batch(1)
    assert 0 < won.sum() < won.size and {*contexts(winners)} == {*contexts(trials, won)}
    text = (workdir / "trials" / "step-000001-train.jsonl").read_text()
    (tmp_path / "edited.txt").write_text("\ufeff" + text.replace("\n", "\r\n\r\n"))
    assert read(saved, tmp_path / "edited.txt").digest() == read(saved, workdir).digest()


@pytest.mark.slow
def test_a_tokenizers_trials_keep_their_chat_template(small_folder, tmp_path):
    algorithm = assemble(english_config(small_folder, {"reply.mask": "legal"}))
    trials = jax.device_get(batch_at(algorithm, first_params(algorithm), 1))
    logged = transcripts.of_training(only_env(algorithm), trials, 1, None, 1)
    Workdir(tmp_path).write_trials(1, "train", logged)
    tokens, prompt, reply = (x[0, 0, 0] for x in read([algorithm], tmp_path).batch(1))
    np.testing.assert_array_equal(
        tokens[:prompt], trials.tokens[0, 0, 0, : trials.prompt_length[0, 0, 0]]
    )
    assert (
        only_env(algorithm).dialogue.vocabulary.decode(tokens[prompt:][:reply])
        == logged[0].steps[0].reply
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda trial: trial | {"split": "test"}, "no trial of the split train"),
        (lambda trial: trial | {"env": "sokoban"}, "holds trials of sokoban"),
        (lambda trial: [trial], "line 1 is no trial"),
        ({"prompt": "Hello"}, "other symbols"),
        ({"reply": ""}, "without a prompt or a reply"),
        ({"prompt": "start:" * 999}, "has room for"),
    ],
)
def test_unfit_trials_are_refused(saved, tmp_path, change, message):
    trial = json.loads((saved[2] / "trials" / "step-000001-train.jsonl").read_text().split("\n")[0])
    trial = change(trial) if callable(change) else trial | {"steps": [trial["steps"][0] | change]}
    (tmp_path / "a.jsonl").write_text(json.dumps(trial))
    with pytest.raises(LamerError, match=message):
        read(saved, tmp_path)


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        ("minesweeper_tiny", {}, "set one of player and trials"),
        ("minesweeper_reflect", {"trials": "a"}, "set one of player and trials"),
        ("minesweeper_reflect", {"won_only": True}, "is for saved trials"),
        ("minesweeper_tiny", {"trials": "a", "won_only": True, "later_turns": False}, "lost first"),
        ("minesweeper_tiny", {"trials": "nowhere"}, "there is no .*nowhere"),
        ("minesweeper_tiny", {"player": "OptimalPlayer"}, "Choose from RandomPlayer"),
        ("sokoban_tiny", {"player": "RandomPlayer"}, "reflection_tokens is 3, but .* can take 4"),
        ("webshop_tiny", {"player": "RandomPlayer"}, "no player to imitate"),
    ],
)
def test_bad_settings_leave_no_workdir(tmp_path, own_cache, preset, settings, message):
    settings = {f"train.warm_start.{k}": v for k, v in (settings | {"steps": 1}).items()}
    with pytest.raises(LamerError, match=message):
        train(load_config(preset, settings), tmp_path / "run", progress=False)
    assert not (tmp_path / "run").exists()
