"""The mask for actions that are known only at run time."""

import random
import re

import jax
import numpy as np
import pytest

from envs_jax.host import ANY_TEXT
from lamer_jax.config import ReplyConfig
from lamer_jax.text.automaton import RUNNING, Tagged, byte_automaton
from lamer_jax.text.bridge import read_action
from lamer_jax.text.trie import FreeSyntax, TrieGrammar
from lamer_jax.text.vocabulary import pretrained
from tests.helpers import plain

ACTIONS = ["go", "go to 1", "go to 12", "é√", "a > b", "click[< prev]", f"search[{ANY_TEXT}]"]


@pytest.fixture(scope="module")
def words(small_folder):
    return pretrained(small_folder, 1024, [0, 3])


@pytest.mark.parametrize("reasoning", [False, True])
def test_random_replies_are_the_legal_actions_and_end_in_time(words, reasoning):
    limit, rng = 30, random.Random(0)
    config = ReplyConfig(max_tokens=limit, reasoning=reasoning, mask="legal")
    grammar, found = TrieGrammar(words, config, 128), set()
    allowed, advance, outcome = map(jax.jit, (grammar.allowed, grammar.advance, grammar.outcome))
    for _ in range(60):
        offered = rng.sample(ACTIONS, rng.randint(1, 3))
        (legal, left_out), state, reply = grammar.build(offered), grammar.start(False), []
        while outcome(state) == RUNNING:
            reply.append(int(rng.choice(np.flatnonzero(allowed(state, legal, limit - len(reply))))))
            state = advance(state, reply[-1], legal)
        assert len(reply) <= limit and outcome(state) == 0 and not left_out
        action = plain.inside("action", words.decode(reply)).strip()
        assert read_action(words.decode(reply)) == action
        found.add(action := re.sub(r"^search\[[^\]\n]+\]$", ACTIONS[-1], action))
        assert action in offered
    assert found == set(ACTIONS)


def test_actions_that_cannot_be_written_are_counted(words):
    grammar = TrieGrammar(words, ReplyConfig(max_tokens=16, reasoning=False, mask="legal"), 24)
    assert grammar.build(["go", "go", "x" * 40, "a</action>b"])[1] == 2
    assert 0 < grammar.build("abcdefghijklmnopqrstuvwxyz")[1] < 26


def test_reading_an_action_agrees_with_a_regular_expression():
    rng, parts = random.Random(0), ["<action>", "</action>", "<", "action>", " ", "\n", "a", "b"]
    for _ in range(3000):
        reply = "".join(rng.choices(parts, k=rng.randrange(9)))
        assert read_action(reply) == (plain.inside("action", reply) or "").strip()


def test_an_action_in_a_block_of_thinking_is_not_played():
    states, table = byte_automaton([Tagged("action", FreeSyntax())], strict=False, reasoning=True)
    pieces = ["<think>", "</think>", "<action>", "</action>", "<", "<th", "a", "b"]
    rng, played = random.Random(0), 0
    for _ in range(3000):
        reply, thinking, action, expected = rng.choices(pieces, k=9), False, None, ""
        for piece in reply:
            if thinking or (piece == "<think>" and action is None):
                thinking = piece != "</think>"
            elif piece == "</action>":
                expected = action
                break
            elif piece == "<action>":
                action = ""
            elif action is not None:
                action += piece
        else:
            expected = action = None
        state = 1
        for byte in "".join(reply).encode():
            state = table[state, byte] if states[state].outcome == RUNNING else state
        assert (states[state].outcome == 0) == (expected is not None), reply
        assert read_action("".join(reply)) == (expected or ""), reply
        played += bool(expected)
    assert played > 100
