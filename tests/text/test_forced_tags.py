"""`reply.force_tags`: the prompt opens the tag, and a turn ends with its action."""

import re

import jax
import numpy as np
import pytest

from lamer_jax import LamerError, load_config, train
from lamer_jax.algorithm.build import assemble
from lamer_jax.text.automaton import RUNNING, Tagged, Verbatim, byte_automaton
from lamer_jax.text.game import INVALID
from tests.helpers.algorithms import (
    batch_at,
    first_params,
    first_update,
    only_env,
    state_of,
)
from tests.helpers.small_model import english_config

FORCED = {"reply.force_tags": True, "reply.reasoning": False}


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        ("re", RUNNING),
        ("red", 0),
        ("Red", INVALID),
        ("r ed", INVALID),
        ("red</", 0),
        ("redo", INVALID),
        ("go", RUNNING),  # It may yet be gold.
        ("go</action>", 1),
        ("gold", 2),
        ("<action>", INVALID),
    ],
)
def test_a_reply_ends_at_an_action_that_cannot_go_on(reply, outcome):
    kinds = [Tagged("action", Verbatim(["red", "go", "gold"]))]
    (states, table), state = byte_automaton(kinds, True, False, opened=True), 1
    for byte in reply.encode():
        state = table[state, byte]
    assert states[state].outcome == outcome


def test_it_is_refused_where_no_tag_is_forced():
    for preset, settings in [
        ("minesweeper_smol", {"reply.force_tags": True, "reply.reasoning": True}),
        ("maze_tiny", FORCED),
    ]:
        with pytest.raises(LamerError, match="force_tags"):
            load_config(preset, settings)


@pytest.mark.slow
def test_replies_hold_no_opening_tag_and_are_played_remembered_and_trained(small_folder):
    algorithm = assemble(english_config(small_folder, FORCED))
    state = state_of(algorithm, first_params(algorithm))
    trials = jax.device_get(batch_at(algorithm, state.params, 1))
    decode = only_env(algorithm).dialogue.vocabulary.decode
    assert trials.valid[trials.live].all()
    for where in zip(*np.nonzero(trials.live), strict=True):
        cut, tokens = trials.prompt_length[where], trials.tokens[where]
        prompt, reply = decode(tokens[:cut]), decode(tokens[cut:][: trials.reply_length[where]])
        if trials.reflection[where]:
            remark, after = reply.partition("</remark>")[0], (*where[:2], where[2] + 1)
            assert prompt.endswith("<remark>") and "</remark>" in reply
            if remark and remark.isascii():
                assert remark in decode(trials.tokens[after][: trials.prompt_length[after]])
        else:
            # The last token may reach into the closing tag.
            row, col = map(int, re.fullmatch(r" \((\d), (\d)\)(?:</?)?", reply).groups())
            assert prompt.endswith("<action>")
            assert trials.before[where][row - 1, col - 1] != trials.after[where][row - 1, col - 1]
    assert trials.reflection.any()
    assert first_update(algorithm, state.params, trials)[1]["logprob_gap"] < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("mask", ["legal", "grammar"])
def test_a_text_environment_gets_the_actions_and_its_trials_can_be_imitated(
    small_folder, tmp_path, mask
):
    settings = FORCED | {
        "env.name": "custom",
        "env.entry": "tests.helpers.text_envs:Counter",
        "env.size": 6,
    }
    settings |= {"env.mines": 3, "env.reward": "sparse", "reply.mask": mask, "train.steps": 1}
    settings |= {
        f"prompt.{name}_tokens": 8 for name in ("observation", "summary", "menu", "action")
    }
    settings |= {"eval.every": None}
    row = train(english_config(small_folder, settings), tmp_path / "a", progress=False)[-1]
    assert row["train/invalid_turns"] == 0 and row["train/logprob_gap"] < 1e-5
    if mask == "legal":
        assert row["train/reward"] > 0
        settings |= {"train.warm_start.trials": tmp_path / "a", "train.warm_start.steps": 1}
        config = english_config(small_folder, settings | {"train.steps": 0})
        assert train(config, tmp_path / "b", progress=False)[0]["warm_start/loss"] > 0
