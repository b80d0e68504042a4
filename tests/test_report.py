"""Reports, notebook outputs and GIFs, of made-up runs."""

import dataclasses
import html.parser
import io
import os
import random
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

from envs_jax import MineSweeper, Sokoban
from lamer_jax import LamerError, Step, Transcript, load_config, report
from lamer_jax.cli.main import main
from lamer_jax.storage.report_page import _spread
from lamer_jax.storage.workdir import Workdir
from lamer_jax.view.boards import picture

HOSTILE = (
    '</template></div><script>document.title="x"</script><img src=x onerror=a()>" \x1b[2J\u202e'
)
TURN = Step(1, 1, "prompt", "reply", True, 0.0, False, -0.25, "? ?\n? 1", "* ?\n? 1")
REFLECTION = Step(1, None, HOSTILE, HOSTILE, True, 0.0, False, 1.5, "", "")
WIN = dataclasses.replace(TURN, attempt=2, reward=10.0, won=True, before=HOSTILE, after=HOSTILE)
STEPS = {
    "won at once": (dataclasses.replace(WIN, attempt=1),),
    "won after reflecting": (TURN, REFLECTION, WIN),
    "won on a retry": (TURN, WIN),
    "not won": (TURN,),
    "failed": (),
}


def trials(step=0):
    return [Transcript("minesweeper", "train", step, 1, 1, steps) for steps in STEPS.values()]


def made_up(path, steps=3, **settings):
    workdir = Workdir(path)
    with workdir.claim(load_config("minesweeper_tiny", settings), {}):
        for step in range(steps):
            bounds = {"eval/pass_low@1": 0.05, "eval/pass_high@1": 0.375}
            workdir.log({"step": step, "eval/pass@1": step / 8, "train/loss": None} | bounds)
            workdir.write_trials(step, "train", trials(step))
    return workdir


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
    for content, scripts in ((page, 1), (trials()[1]._repr_html_(), 0)):
        tags, attributes, text = parsed(content)
        assert tags.count("script") == scripts and not {"onerror", "onclick", "href"} & attributes
        assert '<script>document.title="x"</script>' in text and "\\x1b[2J\\u202e" in text
    assert "25.0 [5.0, 37.5]" in page and "they differ in env.mines" in page
    step = dataclasses.replace(TURN, reply="\x1b[2J\r\n# Task 9")
    text = str(dataclasses.replace(trials()[0], steps=(step,)))
    assert text.endswith("Reply:\n  | \\x1b[2J\\r\n  | # Task 9\n")


def test_a_long_runs_report_is_bounded_and_covers_all_of_it(tmp_path):
    made_up(tmp_path / "a", steps=130)
    page = report(tmp_path / "a", tmp_path / "a.html").read_text()
    assert page.count("<template") == 400 and "those of some steps only" in page
    assert all(f'data-step="{step}"' in page for step in (0, 64, 129))
    for size in range(40):
        steps = sorted(random.Random(size).sample(range(99), size))
        assert sorted(_spread(steps)) == steps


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
        (["a"] * 31, "1 to 30 runs"),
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


@pytest.mark.slow
def test_the_viewer_filters_in_a_browser_and_loads_nothing(tmp_path):
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    url = report([made_up(tmp_path / n).path for n in "ab"], tmp_path / "a.html").as_uri()
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with api.sync_playwright() as driver:
        page, seen = driver.chromium.launch(executable_path=chromium, args=flags).new_page(), []
        page.on("request", lambda request: seen.append(request.url))
        page.on("console", lambda message: seen.append(message.text))
        page.goto(url)
        assert page.inner_text("output") == "1 of 30"
        page.select_option("[name=outcome]", "won after reflecting")
        page.select_option("[name=step]", "1")
        page.click("#next")
        assert page.inner_text("output") == "2 of 2" and page.is_disabled("#next")
        left, right = (column.bounding_box() for column in page.locator(".attempt").all())
        assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
        page.click(".reflection summary")
        assert page.inner_text(".reflection .prompt").startswith("</template></div><script>")
        assert "advantage +1.500" in page.inner_text(".reflection")
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.title() == "a, b · lamer-jax" and seen == [url]
