"""Sokoban in words: its parser, its mask, its turns and its whole trial."""

import itertools
import random

import jax
import numpy as np
import pytest

from envs_jax import Sokoban, SokobanLevels
from lamer_jax import load_config
from lamer_jax.algorithm.build import assemble
from lamer_jax.text.game import INVALID
from lamer_jax.text.sokoban import SokobanText
from lamer_jax.text.wording import Phrasing
from tests.helpers import plain
from tests.helpers.algorithms import (
    batch_at,
    first_params,
    first_update,
    only_env,
)
from tests.helpers.dialogues import FREE, dialogue_for, read_all
from tests.helpers.plain_sokoban import NAMES, Level, parse_turn, xsb

SOKOBAN = {"env.name": "sokoban", "env.size": 6, "env.mines": 3}


def mangled_turn(rng):
    words = rng.choices([*NAMES * 9, "Up", "LEFT", "u", "upp", "", "north"], k=rng.randint(1, 5))
    parts = ["<action>", *[part for word in words for part in (", ", word)][1:], "</action>"]
    for _ in range(rng.choice([0, 0, 1, 2])):
        noise = [" ", "\n", ",", ".", "<action>", "</action>", "<action>down", "é", "<"]
        parts.insert(rng.randrange(len(parts) + 1), rng.choice(noise))
    return rng.choice(["", "I go up, so "]) + "".join(parts) + rng.choice(".\n ")


@pytest.mark.parametrize("limit", [1, 3])
def test_the_parser_agrees_with_a_plain_one(model_name, limit):
    dialogue = dialogue_for(model_name, FREE | SOKOBAN | {"env.moves_per_turn": limit})
    rng, spellings = random.Random(limit), dialogue.text.spellings
    texts = [mangled_turn(rng) for _ in range(1500)]
    replies = [plain.random_split(text, dialogue.vocabulary, rng) for text in texts]
    outcomes = read_all(dialogue.grammar, replies, False)[2].tolist()
    ours = [plain.INVALID if n == INVALID else spellings[n].split(", ") for n in outcomes]
    assert ours == [parse_turn(text, limit) for text in texts]
    assert 0.2 < ours.count(plain.INVALID) / len(ours) < 0.8


def test_the_mask_allows_the_turns_without_a_blocked_move():
    game = Sokoban()
    text = SokobanText(game, 3, 7, Phrasing(reasoning=False, symbolic=True))
    states = jax.jit(jax.vmap(game.reset))(jax.random.split(jax.random.key(0), 30))
    masks = jax.jit(jax.vmap(text.legal))(states).tolist()
    for board, mask in zip(jax.vmap(game.observe)(states), masks, strict=True):
        level = Level(xsb(board))
        for spelling, legal in zip(text.spellings, mask, strict=True):
            path = itertools.accumulate(spelling.split(", "), level.move, initial=level.start)
            assert legal == all(a != b for a, b in itertools.pairwise(path))


@pytest.mark.parametrize(
    ("turn", "row", "moves", "reward"),
    [
        ("right", "# @$. #", 1, -0.1),
        ("right, right", "#  @* #", 2, 10.8),
        ("right, right, right", "#  @* #", 2, 10.8),  # It stops at the win.
        ("left, up, right", "# @$. #", 3, -0.3),
        (None, "#@ $. #", 0, -0.1),
    ],
)
def test_a_turn_pays_the_sum_of_its_moves(turn, row, moves, reward):
    game = SokobanLevels([["#######", "#@ $. #", "#######"]], "shaped")
    text = SokobanText(game, 3, 7, Phrasing(reasoning=False, symbolic=False))
    state, paid = text.act(game.level(0), text.spellings.index(turn) if turn else INVALID)
    assert (game.to_level(state)[1], state.moves) == (row, moves)
    assert paid == pytest.approx(reward)


def test_symbols_name_each_cell_from_the_player():
    game = SokobanLevels([["#####", "#+$ #", "##  #", "#####"]], min_size=11)
    text = SokobanText(game, 3, 7, Phrasing(reasoning=False, symbolic=True))
    words = zip(text.observation_slots, text.observe(game.level(0)).tolist(), strict=True)
    expected = " +0,+0=O +0,+1=X +0,+2=_ +1,+1=_ +1,+2=_"
    assert "".join(slot[i] for slot, i in words) == expected


@pytest.mark.slow
def test_a_compiled_trial_in_english_replays_in_plain_python(small_folder):
    settings = {"model.name": small_folder, "reply.max_tokens": 40, "trial.turns": 3}
    settings |= {"train.tasks": 2, "train.trials_per_task": 2, "sampling.temperature": 0.7}
    algorithm = assemble(load_config("sokoban_smol", settings))
    model, decode = first_params(algorithm), only_env(algorithm).dialogue.vocabulary.decode
    trials = batch_at(algorithm, model, 1)
    record, marks = jax.device_get(trials), str.maketrans("_OX√PS", " .$*@+")
    for trial in np.ndindex(2, 2):
        attempt = None
        for i in np.flatnonzero(record.live[trial] & ~record.reflection[trial]):
            step = jax.tree.map(lambda x, at=(*trial, i): x[at], record)
            prompt = decode(step.tokens[: step.prompt_length].tolist())
            lines = [line for line in prompt.split("\n") if line[1:4] == ": #"]
            rows = [line[3::2].translate(marks) for line in lines]
            level = Level(rows[:6])
            if step.attempt != attempt:
                attempt, position = step.attempt, level.start
            assert rows[-6:] == level.rows(position)
            reply, reward = step.tokens[step.prompt_length :][: step.reply_length].tolist(), 0
            for name in parse_turn(decode(reply), 3):
                if level.distance(position):
                    before, position = position, level.move(position, name)
                    placed = len(position[1] & level.targets) - len(before[1] & level.targets)
                    reward += placed - 0.1 + 10 * (position[1] == level.targets)
                    assert position != before
            assert step.valid and step.reward == pytest.approx(reward, abs=1e-5)
    assert record.reflection.any()
    assert first_update(algorithm, model, trials)[1]["logprob_gap"] < 1e-3
