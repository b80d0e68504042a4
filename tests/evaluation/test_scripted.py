"""A scripted player leaves the same records as a model."""

import pyarrow.parquet
import pytest

from lamer_jax import compare, evaluate, load_config, report
from lamer_jax.storage.workdir import Workdir

SMALL = {"env.size": 4, "env.mines": 2, "trial.turns": 4, "eval.tasks": 64}
SMALL |= {"cluster.auto_detect": False}


def test_a_player_has_a_table_trials_a_report_and_a_paired_comparison(tmp_path):
    """The preset names a model on the hub, which a script does not need."""
    config = load_config("minesweeper_qwen3_4b", SMALL | {"model.name": "nobody/no-such-model"})
    rows = {
        name: evaluate(config, player=name, out=tmp_path / f"{name}.parquet", log=tmp_path / name)
        for name in ("PosteriorPlayer", "RandomPlayer")
    }
    row, table = rows["RandomPlayer"], pyarrow.parquet.read_table(tmp_path / "RandomPlayer.parquet")
    assert sum(table["won"].to_pylist()) / 64 == row["eval/pass@3"]
    assert row["eval/invalid_turns"] == 0 and row["eval/reply_tokens"] is None
    assert table["log_prob"].null_count == len(table) and not any(table["reflection"].to_pylist())

    trials = Workdir(tmp_path / "RandomPlayer").transcripts(0)
    first = trials[0].steps[0]
    assert len(trials) == 64 and "MineSweeper" in first.prompt
    assert first.reply == f"<action>{first.action}</action>"
    assert (
        "PosteriorPlayer"
        in report([tmp_path / name for name in rows], tmp_path / "a.html").read_text()
    )

    paired = {
        each["metric"]: each for each in compare(*(tmp_path / f"{name}.parquet" for name in rows))
    }
    gap = rows["PosteriorPlayer"]["eval/pass@3"] - row["eval/pass@3"]
    assert paired["pass@3"]["difference"] == pytest.approx(gap) and paired["pass@3"]["low"] > 0
