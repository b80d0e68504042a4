"""Reports, notebook outputs and GIFs, of made-up runs."""

import dataclasses
import html.parser
import io
import os
import random
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import lamer_jax
from envs_jax import MineSweeper, Sokoban
from lamer_jax import LamerError, Transcript, load_config, report
from lamer_jax.cli.main import main
from lamer_jax.storage.report_page import _spread
from lamer_jax.storage.workdir import Workdir
from lamer_jax.view.boards import picture
from tests.helpers import fakes
from tests.helpers.made_up_runs import HOSTILE, REFLECTION, STEPS, TURN, made_up, trials
from tests.helpers.pages import table_rows, trial_html, unpacked


def parsed(page):
    """Its tags, the names of their attributes, and its text."""
    tags, attributes, text, parser = [], set(), [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, pairs: (tags.append(tag), attributes.update(dict(pairs)))
    parser.handle_data = text.append
    parser.feed(page)
    return tags, attributes, "".join(text)


def test_trials_read_back_and_name_their_outcome(tmp_path):
    assert made_up(tmp_path).transcripts(2) == trials(2)
    assert [trial.outcome for trial in trials()] == list(STEPS)


def test_a_models_text_stays_text(tmp_path):
    made_up(tmp_path / '<b onclick="a">', **{"prompt.wording.act": HOSTILE})
    made_up(tmp_path / "b", **{"env.mines": 4})
    page = report(sorted(tmp_path.iterdir()), tmp_path / "a.html").read_text()
    for content, scripts in ((page + trial_html(page), 4), (trials()[1]._repr_html_(), 0)):
        tags, attributes, text = parsed(content)
        assert tags.count("script") == scripts and not {"onerror", "onclick", "href"} & attributes
        assert '<script>document.title="x"</script>' in text and "\\x1b[2J\\u202e" in text
    assert "0.250 [0.050, 0.375]" in page and "they differ in env.mines" in page
    step = dataclasses.replace(TURN, reply="\x1b[2J\r\n# Task 9")
    text = str(dataclasses.replace(trials()[0], steps=(step,)))
    assert text.endswith("Reply:\n  | \\x1b[2J\\r\n  | # Task 9\n")


def test_a_long_runs_report_is_bounded_and_covers_all_of_it(tmp_path):
    made_up(tmp_path / "a", steps=130)
    page = report(tmp_path / "a", tmp_path / "a.html").read_text()
    steps = [trial["step"] for trial in unpacked(page, "trials")]
    assert len(steps) == 400 and {"0", "64", "129"} < {*steps} and "of some steps only" in page
    for size in range(40):
        steps = sorted(random.Random(size).sample(range(99), size))
        assert sorted(_spread(steps)) == steps


def test_each_metric_is_drawn_as_it_was_logged_and_seeds_are_one_band(tmp_path, monkeypatch):
    for seed, steps in ((0, 300), (1, 250)):
        made_up(tmp_path / f"seed-{seed}", 0, seed=seed).write(
            Workdir(tmp_path / f"seed-{seed}").path / "metrics.jsonl",
            "".join(
                f'{{"step": {n}, "train/a": {n + seed / 2}, "b": null}}\n' for n in range(steps)
            ),
        )
    made_up(tmp_path / "other", **{"optim.learning_rate": 0.5})

    def lines():
        data = unpacked(page := report(tmp_path, tmp_path / "a.html").read_text(), "curves")
        assert [arm["name"] for arm in data["arms"]] == ["other", "seed-*"]
        assert '<tr class="differs"><td>optim.learning_rate</td><td>0.5</td><td>0.001</td>' in page
        first = {chart["metric"]: chart["lines"][0] for chart in data["charts"]}
        return {name: (data["axes"][x["axis"]], *x["values"]) for name, x in first.items()}

    found, steps = lines(), [*range(250)]
    assert found["eval/pass@1"] == ([0, 1, 2], [0, 0.125, 0.25], [0.05] * 3, [0.375] * 3)
    assert found["train/a"] == (steps, *([n + more for n in steps] for more in (0.25, 0, 0.5)))
    assert len(found) == 2  # The other four metrics are constant, or have no value.
    monkeypatch.setattr("lamer_jax.view.series.MAX_POINTS", 400)
    assert lines()["train/a"][::2] == (steps[1::2], steps[1::2])


def test_a_few_charts_lead_and_each_other_metric_is_in_one_group_or_is_constant(tmp_path):
    changing = ["eval/pass@1", "train/entropy@1", "train/remark_tokens", "time/update", "mine"]
    for name, rate in (("a", 0.5), ("b", 0.25)):
        run = made_up(tmp_path / name, 0, **{"optim.learning_rate": rate})
        fixed = {"eval/pass@3": 0, "train/trials": 2048, "train/learning_rate": rate, "x": None}
        for step in range(3):
            run.log({"step": step} | dict.fromkeys(changing, step / 4) | fixed)
    page = report(tmp_path, tmp_path / "a.html").read_text()
    assert [(chart["group"], chart["metric"]) for chart in unpacked(page, "curves")["charts"]] == [
        ("learns", "eval/pass@3"),
        ("learns", "eval/pass@1"),
        ("explores", "train/entropy@1"),
        ("reflects", "train/remark_tokens"),
        ("speed", "time/update"),
        ("other", "mine"),
    ]
    assert table_rows(page, "constants") == [
        ["train/learning_rate", "0.5: a0.25: b"],
        ["train/trials", "2,048"],
        ["x", "no value"],
    ]


def test_a_board_has_its_numbers_its_played_cell_and_its_ending():
    lost = dataclasses.replace(TURN, action="(1, 2)", done=True, after="? *\n? 1")
    old = dataclasses.replace(TURN, attempt=2, reply="(1, 1)? No: <action>(2,1)</action>")
    last = dataclasses.replace(TURN, attempt=3, action="", valid=False, done=False)
    trial = Transcript("minesweeper", "test", 0, 1, 1, (lost, REFLECTION, old, last))
    assert trial.endings == ["lost", "not won", "out of turns"]
    text = trial._repr_html_()
    assert text.count(' played"') == 2 and "<th></th><th>1</th><th>2</th>" in text
    assert '<th>1</th><td class="t10">?</td><td class="t9 played">' in text
    assert '<th>2</th><td class="t10 played">' in text


def test_a_bad_report_gets_one_line_and_leaves_the_old_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    made_up("a", steps=0), made_up("b")
    assert main(["report", "a", "a/"]) == 0
    before, _ = (tmp_path / "report.html").read_bytes(), capsys.readouterr()
    (tmp_path / "b" / "trials" / "step-000001-train.jsonl").write_text('{"env": 1}')
    for args, message in [
        ([], "Name the runs"),
        (["a", "c"], "not a run's workdir"),
        (["a", "--out=a/config.yaml"], "Name an .html file"),
        (["b"], "step-000001-train.jsonl is damaged"),
        ([*map(str, range(257))], "up to 256 runs"),
    ]:
        assert main(["report", *args]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    assert (tmp_path / "report.html").read_bytes() == before


@pytest.mark.parametrize(("name", "game"), [("minesweeper", MineSweeper), ("sokoban", Sokoban)])
def test_a_board_in_words_and_a_state_are_drawn_as_the_game_draws_them(name, game):
    state = (game := game()).reset(jax.random.key(0))
    words = "\n".join(" ".join(game.marks[v] for v in row) for row in game.observe(state).tolist())
    np.testing.assert_array_equal(picture(name, words), game.render_image(state))
    shown = Image.open(io.BytesIO(state._repr_png_())).convert("RGB")
    np.testing.assert_array_equal(shown, game.render_image(state))


def test_a_gif_has_a_frame_for_each_start_and_step(tmp_path):
    trials()[1].save_gif(tmp_path / "a.gif")
    assert Image.open(tmp_path / "a.gif").n_frames == 2 + 3
    for trial, name in ((trials()[-1], "b.gif"), (trials()[0], "b.png"), (trials()[0], "c/b.gif")):
        with pytest.raises(LamerError):
            trial.save_gif(tmp_path / name)
    assert os.listdir(tmp_path) == ["a.gif"]


def test_a_report_replaces_only_a_report(faked_in_tmp_path):
    lamer_jax.train(fakes.config({"train.steps": 0}), "run", progress=False)
    assert lamer_jax.report("run", "a.html") == lamer_jax.report("run", "a.html")
    Path("b.html").write_text("mine")
    with pytest.raises(LamerError, match="is not a report"):
        lamer_jax.report("run", "b.html")


def test_the_reports_summary_says_what_was_left_out(tmp_path):
    workdir = Workdir(tmp_path / "run")
    with workdir.claim(load_config("minesweeper_tiny"), {}):
        row = {"step": 0, "eval/pass@1": 0.5, "eval/trials": 150, "eval/failed_trials": 106}
        workdir.log(row | {"eval/distinct_tasks": 3, "eval/trained_tasks": 2})
    summary = report(workdir.path, tmp_path / "a.html").read_text().partition('class="charts"')[0]
    for text in ("failed in 106 of 256 trials", "only 3 distinct", "trained on 2 of these 3"):
        assert text in summary
