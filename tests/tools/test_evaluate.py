"""The scores of a policy or a scripted player count every task alike."""

import collections
import re

import jax
import numpy as np
import pytest

import lamer_jax
from envs_jax import players
from lamer_jax import LamerError, evaluate, load_config
from tests.helpers.doors import OneGuess, doors
from tests.helpers.parity import questions, write


@pytest.mark.slow
def test_one_guess_among_five_doors_wins_one_time_in_five():
    many = {"trial.attempts": 3, "eval.tasks": 2048}
    in_jax = load_config("minesweeper_tiny", many | {"env.name": "custom", "env.entry": OneGuess})
    rows = [evaluate(config, player="RandomPlayer") for config in (doors(many), in_jax)]
    scores = [[row[f"eval/pass@{k}"] for k in (1, 2, 3)] for row in rows]
    player = players.RandomPlayer(OneGuess())
    scores.append(players.pass_at_k(player, jax.random.key(0), steps=7, trials=2048))
    np.testing.assert_allclose(scores, [[0.2, 0.36, 0.488]] * 3, atol=0.03)
    assert rows[0]["eval/distinct_tasks"] == 999 and 480 < rows[1]["eval/distinct_tasks"] <= 500


def asked(messages):
    return int(re.search(r"Say (\d+)", messages[-1]["content"])[1])


def test_a_raise_is_a_loss_and_every_row_counts_alike(small_folder, tmp_path):
    """The dataset is only a test split, of which 50 tasks would be two and a half rounds."""
    config = questions(small_folder, write(tmp_path / "a.jsonl", train=0), **{"eval.tasks": 50})
    played = []

    def policy(messages):
        played.append(n := asked(messages))
        return f"<action>{n % 2 if n < 10 else 'unsure' if n < 12 else 9}</action>"

    row = lamer_jax.evaluate(config, policy=policy, progress=False, out=tmp_path / "a.parquet")
    assert collections.Counter(played) == dict.fromkeys(range(20), 2)
    assert (row["eval/pass@1"], row["eval/trials"], row["eval/failed_trials"]) == (0.5, 40, 4)
    with pytest.raises(LamerError, match="exists already"):
        lamer_jax.evaluate(config, policy=policy, out=tmp_path / "a.parquet")
    with pytest.raises(LamerError, match="has no train task"):
        lamer_jax.train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_policy_is_asked_again_and_a_missing_reply_leaves_no_score(small_folder, tmp_path):
    config, calls = questions(small_folder, write(tmp_path / "a.jsonl")), collections.Counter()
    config = config.model_copy(update={"eval": config.eval.model_copy(update={"tasks": 20})})

    def score(right, broken=(), **options):
        def policy(messages):
            calls[n := asked(messages)] += 1
            if n in broken or (n == 1 and calls[n] == 1):
                raise TimeoutError
            return f"{'Hm. ' * 900 * (n == 2)}<action>{n % 2 if right else 9}</action>"

        return lamer_jax.evaluate(config, policy=policy, log=tmp_path / "log", **options)

    row = score(right=False, broken=[0])
    assert row["eval/pass@1"] is None and row["eval/failed_trials"] == 1 and calls[1] == 2
    with pytest.raises(LamerError, match="does not repeat them"):
        score(right=True)
    calls.clear()
    assert score(right=False, same_policy=True)["eval/pass@1"] == 0 and calls == {0: 1}
    row = score(right=True)  # The reply to row 2 is far over the sampler's limit.
    assert (row["eval/pass@1"], row["eval/cut_replies"]) == (1, 1 / 20)
    kept = lamer_jax.load_runs([tmp_path / "log" / "earlier-1", tmp_path / "log"])
    assert kept["eval/pass@1"].to_pylist() == [0, 1]
