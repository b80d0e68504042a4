"""A study's table keeps every current row and takes no stale one."""

import csv
import json
import shutil
from pathlib import Path

import pytest

import lamer_jax
from lamer_jax import LamerError
from lamer_jax.cli.main import main
from tests.helpers import fakes
from tests.helpers.text_envs import DOORS


def test_a_study_in_parts_keeps_every_row_and_tunes_on_validation(faked_in_tmp_path):
    Path("mine.yaml").write_text("config: minesweeper_tiny\ntunes: true\narms: [{name: '=a'}]\n")
    small = fakes.SETTINGS | {"train.steps": 1}
    for method, seeds in (("lamer", [0, 1]), ("gigpo", [1]), ("gigpo", [2])):
        lamer_jax.study("mine.yaml", methods=[method], seeds=seeds, overrides=small, out="out")
    rows = list(csv.DictReader(Path("out/mine.csv").read_text().splitlines()))
    assert [row["agent"] + row["seed"] for row in rows] == ["lamer0", "lamer1", "gigpo1", "gigpo2"]
    assert {(row["condition"], row["eval.split"]) for row in rows} == {("'=a", "validation")}
    assert "lamer:" in Path("out/tuned.yaml").read_text()

    before, other = Path("out/mine.csv").read_text(), small | {"trial.turns": 3}
    lamer_jax.study("mine.yaml", methods=["grpo"], seeds=[0], overrides=other, out="out")
    assert Path("out/earlier-1/mine.csv").read_text() == before
    assert "lamer" not in Path("out/mine.csv").read_text()
    Path("mine.yaml").write_text("config: minesweeper_tiny\ntunes: true\nset: {eval.split: all}\n")
    with pytest.raises(LamerError, match="choose settings on the split all"):
        lamer_jax.study("mine.yaml", out="out")


@pytest.mark.slow
def test_a_study_puts_nothing_stale_into_its_table(tmp_path, capsys):
    (winners := tmp_path / "winners").write_text("1")
    settings = DOORS | {"env.args": json.dumps({"winners": str(winners)}), "eval.tasks": 64}
    del settings["trial.memory"]
    study = [
        "study",
        "main",
        "--config=minesweeper_tiny",
        "--methods=zero_shot",
        f"--out={tmp_path}",
    ]
    study += [f"--config.{key}={value}" for key, value in settings.items()]
    assert main([*study, "--seeds=0"]) == 0
    assert "| zero_shot − RandomPlayer | " in capsys.readouterr().out
    winners.write_text("5")
    assert main([*study, "--seeds=0,1"]) == 2
    assert "cannot stand in one table" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "runs")
    assert main([*study, "--seeds=0"]) == 0
    table = capsys.readouterr().out
    assert "| zero_shot | 1 | 100.0 [" in table and "| RandomPlayer | 1 | 100.0 [" in table


def test_a_list_of_jobs_names_the_arm_of_each_evaluation(tmp_path, capsys):
    flags = ["--config=minesweeper_tiny", "--seeds=0", f"--out={tmp_path}", "--list"]
    assert main(["study", "memory", *flags]) == 0
    listed = capsys.readouterr().err
    assert 'arm "lamer, both, tested blank"' in listed
    assert 'arm "lamer, both, tested swapped"' in listed


def test_the_note_explains_empty_cells_only_if_there_is_one(faked_in_tmp_path):
    small = fakes.SETTINGS | {"train.steps": 1}
    vary = {"credit.gamma_traj": [0, 0.6]}
    lamer_jax.study(config="minesweeper_tiny", vary=vary, seeds=[0], overrides=small, out="out")
    (table,) = Path("out").glob("*.md")
    assert "paired by task" in table.read_text() and "0.1.0" not in table.read_text()
