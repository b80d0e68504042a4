"""What a run says about its reflections, and about replies that are nearly all lost."""

import itertools

import pytest

import lamer_jax
from tests.helpers.small_model import english_config

SETTINGS = {"trial.turns": 1, "trial.attempts": 2, "eval.tasks": 6, "rollout.lanes": 1}
SETTINGS |= {"reply.reflection_tokens": 60, "reply.max_tokens": 40, "prompt.remark_tokens": 6}


def evaluate(folder, action, reflections):
    replies = itertools.cycle(reflections)

    def policy(messages):
        return next(replies) if "<remark>" in messages[0]["content"] else action

    return lamer_jax.evaluate(english_config(folder, SETTINGS), policy=policy, progress=False)


def test_reflections_are_counted_by_what_they_hold(small_folder, capsys):
    remarks = ["qq", "qq", "", " \n", "qzqzqzqzq"]  # Each letter is a token.
    replies = [*(f"<remark>{remark}</remark>" for remark in remarks), "No tags"]
    row = evaluate(small_folder, "<action>(0, 0)</action>", replies)
    names = ["invalid_reflections", "empty_reflections", "cut_reflections", "remark_tokens"]
    assert [row[f"eval/{name}"] for name in names] == pytest.approx([1 / 6, 2 / 6, 1 / 6, 10 / 6])
    assert row["eval/distinct_reflections"] == 2 and "Warning" not in capsys.readouterr().err


@pytest.mark.slow
def test_lost_replies_are_shown_with_a_fix(small_folder, capsys):
    evaluate(small_folder, "I open\x1b (1, 1)", ["<remark></remark>"])
    said = capsys.readouterr().err
    assert r"8 of 8 turns have no valid action, such as 'I open\x1b (1, 1)" in said
    assert "Set reply.mask to grammar" in said
    assert "4 of 4 reflections have no remark, such as '<remark></remark>'. The tags are" in said
