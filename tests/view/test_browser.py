"""The report in Chromium, which can reach no host."""

import csv
import dataclasses
import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from lamer_jax import Transcript, load_config, report, study, train
from tests.helpers import commands, fakes
from tests.helpers.made_up_runs import HOSTILE, REFLECTION, STEPS, TURN, made_up
from tests.helpers.paths import ROOT
from tests.helpers.questions import GRADER, write

pytestmark = pytest.mark.slow
FLAGS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
PHONE = {"width": 400, "height": 700}
ODD_NAME = '=<b>$$x$$, "y"'  # A spreadsheet, a browser and Bokeh could each take this for code.


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("needs chromium")
    with api.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def page(browser):
    """It must load nothing but the file, and log no error."""
    with browser.new_page(viewport={"width": 1280, "height": 800}, has_touch=True) as page:
        seen = []
        page.on("request", lambda request: seen.append(request.url))
        page.on("console", lambda message: seen.extend([message.text] * (message.type != "info")))
        page.on("pageerror", lambda error: seen.append(str(error)))
        yield page
    assert [text for text in seen if not text.startswith(("file://", "blob:"))] == []


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Two seeds of one arm, and a run with a hostile name and a long reply."""
    folder = tmp_path_factory.mktemp("runs")
    for name, settings in {"s0": {}, "s1": {"seed": 1}, ODD_NAME: {"loss.clip_low": 0.1}}.items():
        run = made_up(folder / name, 0, **settings)
        for step in range(3):
            score = step / 8 + (name == "s1") / 4
            others = ["train/entropy@1", "eval/entropy@1", "eval/turns", ODD_NAME]
            row = {"step": step * 10, "eval/pass@1": score, "train/trials": 64}
            run.log(row | dict.fromkeys(others, step))
            long = dataclasses.replace(TURN, reply="x" * 20_000)
            steps = [long, REFLECTION, *(dataclasses.replace(TURN, attempt=n) for n in (2, 3))]
            tasks = [Transcript("minesweeper", "test", step, n, 1, tuple(steps)) for n in (1, 2, 3)]
            run.write_trials(step, "eval", tasks)
    return report(folder, folder / "a.html").as_uri()


def drawn(page):
    """Waits until every unfolded chart is up to date."""
    page.wait_for_selector("#curves[aria-busy=false]")


def opened(page, url):
    page.goto(url)
    drawn(page)
    return page.locator('[data-metric="eval/pass@1"] .plot')


def place(plot, across):
    """The point at that fraction of a chart's width."""
    box = plot.bounding_box()
    return box["x"] + box["width"] * across, box["y"] + box["height"] / 2


def readout(page):
    return page.locator("#readout:visible > *").all_text_contents()


def shown_metrics(page):
    items = page.locator("[data-metric]:visible")
    return items.evaluate_all("items => items.map(item => item.dataset.metric)")


def saved(page, metric, kind):
    with page.expect_download() as download:
        page.get_by_title(f"Save {metric} as {kind}").click()
    return download.value.path()


def is_inside(locator, width):
    """Whether all of the elements, and all of their text, lie within that width."""
    return locator.count() > 0 and locator.evaluate_all(
        """(all, width) => all.every(each => each.getBoundingClientRect().right <= width
            && each.scrollWidth <= each.clientWidth + 1)""",
        width,
    )


def test_a_value_shows_at_the_pointer_and_the_keys_move_it_by_one_logged_step(page, url):
    plot = opened(page, url)
    x, y = place(plot, 0.55)
    page.mouse.move(x, y)
    assert readout(page) == ["step 10", "s*: 0.25 (seeds: 0.125 to 0.375)", f"{ODD_NAME}: 0.125"]
    box = page.locator("#readout").bounding_box()
    assert 0 < box["x"] - x < 30 and 0 < box["y"] - y < 30
    for key, step in (("ArrowRight", 20), ("ArrowRight", 20), ("ArrowLeft", 10), ("Home", 0)):
        page.keyboard.press(key)
        assert readout(page)[0] == f"step {step}"
    page.mouse.move(0, 0)
    assert not readout(page)
    plot.press("ArrowRight")  # with the focus on the chart, and no mouse
    assert readout(page)[0] == "step 10"


def test_the_address_holds_the_zoom_and_the_hidden_arms(page, url):
    plot = opened(page, url)
    page.mouse.move(*place(plot, 0.5))
    page.mouse.down()
    page.mouse.move(*place(plot, 0.95), steps=3)
    page.mouse.up()
    page.locator(".legend button").first.click()
    assert page.url.endswith("#from=10&to=20&hide=0")
    page.reload()
    drawn(page)
    plot.press("Home")
    assert readout(page) == ["step 10", "0.25 (seeds: 0.125 to 0.375)"]
    plot.dblclick()
    drawn(page)
    plot.press("Home")
    assert readout(page)[0] == "step 0" and "from" not in page.url
    page.fill("[name=from]", "500")
    page.keyboard.press("Enter")
    assert "have no value" in plot.inner_text()


def test_a_tap_reads_a_value_and_a_swipe_scrolls(page, url):
    page.set_viewport_size(PHONE)
    plot = opened(page, url)
    plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
    page.touchscreen.tap(*place(plot, 0.55))
    assert readout(page)[0] == "step 10" and is_inside(page.locator("#readout"), 400)

    session = page.context.new_cdp_session(page)

    def swipe(x, y, right, down):
        for n in range(9):
            points = [{"x": x + right * n / 8, "y": y + down * n / 8}]
            kind = "touchMove" if n else "touchStart"
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    swipe(*place(plot, 0.5), 150, 0)
    page.locator("#readout", has_text="step 20").wait_for()
    before = page.evaluate("scrollY")
    swipe(*place(plot, 0.5), 0, -150)
    page.wait_for_function("before => scrollY > before + 50", arg=before)
    assert "from" not in page.url


def test_a_few_charts_lead_and_a_search_needs_all_of_its_words(page, url):
    page.set_viewport_size(PHONE)
    opened(page, url)
    assert page.inner_text("h1").startswith(f"Report on {ODD_NAME}")
    assert shown_metrics(page) == ["eval/pass@1", "train/entropy@1"]
    page.click("summary:has-text('Exploration')")
    page.click("summary:has-text('have not changed')")
    page.reload()
    drawn(page)
    assert shown_metrics(page)[2:] == ["eval/entropy@1", "train/trials"]
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    assert page.locator(".legend").bounding_box()["y"] == 0
    for query, found in {
        "Entropy eval": ["eval/entropy@1"],
        "eval turns, trials": ["eval/turns", "train/trials"],
        "pass entropy": [],
    }.items():
        page.fill("[name=metric]", query)
        assert shown_metrics(page) == found


def test_a_chart_is_saved_as_svg_png_and_csv_and_names_stay_text(page, url):
    opened(page, f"{url}#from=10&open=other")
    assert list(csv.reader(saved(page, "eval/pass@1", "CSV").read_text().splitlines())) == [
        ["arm", "seeds", "metric", "step", "value", "low", "high", "band"],
        [f"'{ODD_NAME}", "1", "eval/pass@1", "10", "0.125", "", "", ""],
        [f"'{ODD_NAME}", "1", "eval/pass@1", "20", "0.25", "", "", ""],
        ["s*", "2", "eval/pass@1", "10", "0.25", "0.125", "0.375", "range of the seeds"],
        ["s*", "2", "eval/pass@1", "20", "0.375", "0.25", "0.5", "range of the seeds"],
    ]
    svg = ElementTree.parse(saved(page, ODD_NAME, "SVG")).getroot()
    texts = list(svg.itertext())
    assert texts.count(ODD_NAME) == 2 and {"s*", "training step"} < set(texts)  # axis and legend
    assert not {"image", "script", "b"} & {node.tag.rpartition("}")[2] for node in svg.iter()}
    pixels = np.asarray(Image.open(saved(page, "eval/pass@1", "PNG")).convert("RGB"))
    is_orange = (pixels == (255, 127, 14)).all(-1)
    assert is_orange.any(0).mean() > 0.5  # The second arm's line crosses most of the picture.


def test_charts_below_the_window_are_printed_in_dark_ink(page, url):
    page.set_viewport_size({"width": 1280, "height": 200})
    page.emulate_media(color_scheme="dark")
    opened(page, url)
    ink = "() => getComputedStyle(document.querySelector('.picture text')).fill"
    assert page.evaluate(ink) == "rgb(160, 168, 184)"
    page.emulate_media(media="print")
    assert page.evaluate(ink) == "rgb(91, 100, 117)"
    assert page.locator('.picture svg:visible:has([stroke="#ff7f0e"])').count() == 2
    assert page.locator(".legend").is_visible() and not page.locator("nav").is_visible()


def test_the_settings_that_differ(page, url):
    page.goto(url)
    page.click("nav [value=settings]")
    assert page.locator("#varied th").all_inner_texts() == ["run", "seed", "loss.clip_low"]


def test_the_list_has_each_outcome_and_a_change_of_step_keeps_the_task_under_a_filter(
    page, tmp_path
):
    run = made_up(tmp_path / "run", 0)
    lost, won = "not won", "won on a retry"
    for step, outcomes in {0: [lost, lost], 10: [lost, won], 5: [lost]}.items():
        tasks = enumerate(outcomes, 1)
        trials = [Transcript("minesweeper", "test", step, n, 1, STEPS[name]) for n, name in tasks]
        run.write_trials(step, "eval", trials)
    page.goto(f"{report(run.path, tmp_path / 'a.html').as_uri()}#view=trials")
    page.locator("#trial h3").wait_for()
    listed = page.locator(".trial-list td.column-outcome:visible")
    assert listed.all_inner_texts() == [lost, won, lost, lost, lost]
    page.select_option("[name=step]", "0")
    page.select_option("[name=outcome]", lost)
    listed.nth(1).click()
    assert page.inner_text("#trial h3") == "Task 2, trial 1: not won"

    page.select_option("[name=step]", "10")
    assert page.inner_text("#trial h3") == "Task 2, trial 1: won in attempt 2"
    assert won in page.inner_text("#trial-notice") and listed.all_inner_texts() == [lost]
    page.select_option("[name=step]", "5")  # This step has not logged task 2.
    assert 'lacks "Task 2' in page.inner_text("#trial-notice")
    page.select_option("[name=step]", "0")
    assert page.inner_text("#trial h3").startswith("Task 2") and page.is_hidden("#trial-notice")


def test_the_address_holds_the_trial_and_a_change_of_step_keeps_the_task(page, url):
    def shown():
        page.locator("#trial h3").wait_for()
        run, step = page.inner_text("#trial .note").split(" · ")[:2]
        return run, step, page.inner_text("#trial h3")[:6], page.input_value("[name=step]")

    page.goto(f"{url}#view=trials")
    page.select_option("[name=run]", "s1")
    page.select_option("[name=step]", "2")
    page.click("#next")
    assert shown() == ("s1", "step 2", "Task 2", "2")
    page.select_option("[name=step]", "0")
    assert shown() == ("s1", "step 0", "Task 2", "0")
    page.go_back()
    page.wait_for_function("document.querySelector('[name=step]').value == 2")
    page.click("#next")
    assert shown() == ("s1", "step 2", "Task 3", "2") and page.is_disabled("#next")
    page.select_option("[name=beside]", "s1, step 0")
    page.reload()
    assert shown() == ("s1", "step 2", "Task 3", "2")
    assert "Task 3" in page.inner_text("#beside h3") and "step 0" in page.inner_text("#beside p")
    left, right = (page.locator(name).bounding_box() for name in ("#trial", "#beside"))
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
    page.click("#trial .reflection summary")
    assert page.inner_text("#trial .reflection .prompt").startswith(HOSTILE[:25])
    page.goto(f"{url}#view=trials&step=77&trial=gone")
    page.locator("text=is not on this page").wait_for()


def test_at_400_pixels_every_score_and_every_attempt_is_whole(page, url):
    page.set_viewport_size(PHONE)
    page.goto(f"{url}#view=trials")
    page.locator(".attempt").first.wait_for()
    assert page.locator(".attempt").count() == 3
    assert is_inside(page.locator(".scores td, .attempt, html"), 400)


def test_a_study_of_20_arms_opens_with_its_differences(page, faked, monkeypatch, tmp_path):
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    settings = fakes.SETTINGS | {"train.steps": 1, "log.report": True}
    vary = {"credit.gamma_traj": [n / 20 for n in range(20)]}
    study(config="minesweeper_tiny", vary=vary, seeds=[0], overrides=settings, out=tmp_path)
    page.set_viewport_size(PHONE)
    page.goto((tmp_path / "sweep-credit.gamma_traj.html").as_uri())
    assert page.locator(".verdict").count() == 19
    assert page.locator(".verdict").first.bounding_box()["y"] < 250
    assert is_inside(page.locator(".stacks td, html"), 400)
    labels, values = (page.locator(f".differences {tag}.score").all()[:3] for tag in ("th", "td"))
    for label, value in zip(labels, values, strict=True):
        assert label.bounding_box()["y"] == value.bounding_box()["y"]
    assert page.locator(".study-figure").evaluate("image => image.naturalWidth") > 0

    page.click("nav [value=curves]")
    drawn(page)
    assert page.locator(".legend button").last.inner_text() == "lamer, gamma_traj 0.95"
    assert page.locator(".legend").bounding_box()["height"] < PHONE["height"] / 4
    page.locator(".plot").first.tap()
    box = page.locator("#readout").bounding_box()
    assert len(readout(page)) == 21 and 0 <= box["y"] <= PHONE["height"] - box["height"]


def test_a_mix_of_the_last_release_leads_with_each_environment(page, tmp_path):
    workdir = shutil.copytree(ROOT / "tests" / "released" / "0.2.0" / "mix", tmp_path / "mix")
    page.goto(report(workdir, tmp_path / "a.html").as_uri())
    drawn(page)
    assert shown_metrics(page)[:3] == ["eval/pass@3", "eval/signs/pass@3", "eval/small/pass@3"]


def check_real(page, workdir, file):
    """Each logged metric is a chart or a constant, and a training trial shows its credit."""
    rows = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    page.goto(file.as_uri())
    drawn(page)
    items = page.locator("[data-metric]")
    metrics = items.evaluate_all("items => items.map(item => item.dataset.metric)")
    assert sorted(metrics) == sorted({name for row in rows for name in row} - {"step"})
    page.click("nav [value=trials]")
    page.select_option("[name=phase]", "train")
    credit = page.locator(".credit").first.inner_text()
    assert "from later attempts" in credit and "in its group" in credit


def test_a_sokoban_run_that_is_still_training(page, tmp_path):
    settings = {"train.steps": 10**6, "train.tasks": 2, "eval.tasks": 16, "eval.every": 10**6}
    flags = "train", "--config=sokoban_tiny", f"--workdir={tmp_path / 'run'}"
    process = commands.start(*flags, settings=settings)
    try:
        commands.wait_for(process, lambda: commands.logged(tmp_path / "run") > 2)
        check_real(page, tmp_path / "run", report(tmp_path / "run", tmp_path / "a.html"))
        assert process.poll() is None
    finally:
        process.kill()
        process.communicate()
    wall = page.locator(".cells.sokoban td").first
    assert "data:image/png" in wall.evaluate("cell => getComputedStyle(cell).backgroundImage")


def test_a_text_environment_with_metrics_of_its_own(page, tmp_path):
    write(tmp_path / "a.jsonl")
    settings = {"env.grader": GRADER, "env.data": tmp_path / "a.jsonl", "train.steps": 2}
    train(load_config("text_tiny", settings | {"eval.tasks": 8}), tmp_path / "run", progress=False)
    check_real(page, tmp_path / "run", tmp_path / "run" / "report.html")
    assert page.inner_text("#trial .id").startswith("q")
    assert page.locator("#trial .board").nth(1).inner_text().startswith("~")
    assert page.locator('[data-metric="train/env_length"]').count() == 1
