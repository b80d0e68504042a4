"""A study's page says which arm is better, with the numbers of the study's Markdown file."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import lamer_jax
from lamer_jax import LamerError
from lamer_jax.evaluation.intervals import Outcomes
from lamer_jax.studies.arms import Arm
from lamer_jax.studies.outputs import write_results
from lamer_jax.studies.plan import Cell
from lamer_jax.studies.request import requested
from tests.helpers import fakes
from tests.helpers.pages import table_rows, unpacked


class Finished(NamedTuple):
    """Stands for an evaluation of 100 trials on each task, with those wins in the last attempt."""

    config: lamer_jax.Config
    wins: list[int]
    run = None

    def scores(self):
        share = np.mean(self.wins) / 100
        return [{"step": 1, "eval/pass@1": 0.0, "eval/pass@2": 0.0, "eval/pass@3": share}]

    def outcomes(self):
        tasks = len(self.wins)
        wins = np.array([[0, 0, count] for count in self.wins])
        return Outcomes(np.arange(tasks, dtype=np.uint64), np.full(tasks, 100), wins)


def written(folder, study, preset, wins_by_arm):
    """Returns the page and the Markdown of a study, given each arm's wins by seed and task."""
    request = requested(study, preset, None, None, None, {}, folder, None, (0, 1))
    cells = []
    for arm, seeds in wins_by_arm:
        cells += [Cell(arm, n, Finished(request.config, wins)) for n, wins in enumerate(seeds)]
    write_results(request, cells)
    return (folder / f"{study}.html").read_text(), (folder / f"{study}.md").read_text()


def test_the_differences_worked_out_on_paper(tmp_path):
    wins_by_arm = [
        (Arm("lamer"), [[50, 60, 70]] * 3),
        (Arm("gigpo"), [[32, 42, 52], [30, 40, 50], [28, 38, 48]]),
        (Arm("grpo", "<script>"), [[40, 40, 40]] * 3),
        (Arm("ppo"), [[59, 70, 81]]),
        (Arm("RandomPlayer"), [[11, 20, 29]]),
    ]
    page, markdown = written(tmp_path, "main", "minesweeper_tiny", wins_by_arm)
    # Each row has three differences with a standard deviation of s, so the interval's half width
    # is 4.303 s / √3. For gigpo they are 18, 20 and 22, by seed. For the others they are by task:
    # 10, 20 and 30; -9, -10 and -11; and 39, 40 and 41.
    rows = table_rows(page, "differences")
    assert [(verdict, last, seeds) for verdict, _, last, _, _, seeds in rows] == [
        ("lamer is better", "+20.0 [+15.0, +25.0]", "3"),
        ("No clear difference", "+20.0 [-4.8, +44.8]", "3"),
        ("ppo is better, but an arm has only one seed", "-10.0 [-12.5, -7.5]", "3 and 1"),
        ("lamer is better", "+40.0 [+37.5, +42.5]", "3 and 1"),
    ]
    for _, label, last, _, first, _ in rows:
        assert f"| {label} | {first} | {last} |" in markdown
    assert "grpo, <script>" not in page and rows[1][1] == "lamer − grpo, <script>"
    assert "paired by task and by seed" in page and "do not learn: RandomPlayer" in page
    assert {".pdf", ".svg", ".png", ".csv"} < {file.suffix for file in tmp_path.glob("main.*")}


def test_a_probes_page_has_the_exact_optima_of_its_markdown(tmp_path):
    page, markdown = written(tmp_path, "exploration", "signpost_tiny", [(Arm("lamer"), [[75, 75]])])
    rows = table_rows(page.partition("Exact optima")[2], "stacks")
    # Three guesses among six doors win half of the trials, and reading the sign wins all.
    assert [row[:3] for row in rows] == [
        ["best", "100.0", ""],
        ["myopic", "50.0", ""],
        ["lamer", "75.0", "50"],
    ]
    assert all(f"| {' | '.join(row)} |" in markdown for row in rows)
    assert "no paired differences" in page


def test_the_report_of_a_studys_folder_has_its_comparison(faked_in_tmp_path):
    settings = fakes.SETTINGS | {"train.steps": 0, "log.report": True}
    vary = {"credit.gamma_traj": [0, 0.5]}
    lamer_jax.study(config="minesweeper_tiny", vary=vary, seeds=[0], overrides=settings, out="out")
    own = Path("out/sweep-credit.gamma_traj.html").read_text()
    names = [arm["name"] for arm in unpacked(own, "curves")["arms"]]
    assert names == ["lamer, gamma_traj 0", "lamer, gamma_traj 0.5"]
    again = lamer_jax.report("out").read_text()
    assert table_rows(again, "differences") == table_rows(own, "differences") != []

    Path("out/sweep-credit.gamma_traj.comparison.json").write_text("{")
    with pytest.raises(LamerError, match="is damaged"):
        lamer_jax.report("out")
