"""The report in Chromium, which can reach no host."""

import dataclasses
import json
import shutil

import pytest

from lamer_jax import Transcript, load_config, report, train
from tests.helpers import commands
from tests.helpers.made_up_runs import HOSTILE, REFLECTION, TURN, made_up
from tests.helpers.questions import GRADER, write

pytestmark = pytest.mark.slow
FLAGS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with api.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def page(browser):
    """It must load nothing but the file, and log no error."""
    with browser.new_page(viewport={"width": 1280, "height": 800}) as page:
        seen = []
        page.on("request", lambda request: seen.append(request.url))
        page.on("console", lambda message: seen.extend([message.text] * (message.type != "info")))
        page.on("pageerror", lambda error: seen.append(str(error)))
        yield page
    assert [text for text in seen if not text.startswith("file://")] == []


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Two seeds of one arm, and a run with a hostile name and a long reply."""
    folder = tmp_path_factory.mktemp("runs")
    for name, settings in {"s0": {}, "s1": {"seed": 1}, "<b>%{y}": {"loss.clip_low": 0.1}}.items():
        run = made_up(folder / name, 0, **settings)
        for step in range(3):
            run.log({"step": step * 10, "eval/pass@1": step / 8 + (name == "s1") / 4})
            long = dataclasses.replace(TURN, reply="x" * 20_000)
            steps = [long, REFLECTION, *(dataclasses.replace(TURN, attempt=n) for n in (2, 3))]
            tasks = [Transcript("minesweeper", "test", step, n, 1, tuple(steps)) for n in (1, 2, 3)]
            run.write_trials(step, "eval", tasks)
    return report(folder, folder / "a.html").as_uri()


def hovered(page, metric):
    page.fill("[name=metric]", metric)
    figure = page.locator("figure[data-ink]:visible").first
    box = figure.locator(".plot").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.55, box["y"] + box["height"] / 2, steps=3)
    figure.locator(".readout").wait_for()
    return figure.locator(".readout > *").all_text_contents()


def test_pointing_at_a_curve_gives_the_step_and_its_values_in_light_and_dark(page, url):
    page.goto(url)
    shown = hovered(page, "eval/pass@1")
    assert sorted(shown) == ["<b>%{y}: 0.125", "s*: 0.25 (seeds: 0.125 to 0.375)", "step 10"]
    page.emulate_media(color_scheme="dark")
    page.locator('figure[data-ink="#a0a8b8"]').first.wait_for()
    assert hovered(page, "eval/pass@1") == shown
    assert page.locator("figure:visible .bk-Figure").count() == 1
    box = page.locator("figure:visible .plot").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.85, box["y"] + 10)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.95, box["y"] + 150, steps=5)
    page.mouse.up()
    assert hovered(page, "eval/pass@1")[0] == "step 20"
    page.mouse.dblclick(box["x"] + 150, box["y"] + 100, delay=30)
    page.wait_for_timeout(500)
    assert hovered(page, "eval/pass@1") == shown
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(22, 24, 29)"
    page.click("nav [value=settings]")
    assert page.locator("#varied th").all_inner_texts() == ["run", "seed", "loss.clip_low"]


def test_the_address_holds_the_trial_and_a_change_of_step_keeps_the_task(page, url):
    def shown():
        page.locator("#trial h3").wait_for()
        place = page.inner_text("#trial .note").split(" · ")[:2]
        return *place, page.inner_text("#trial h3")[:6], page.input_value("[name=step]")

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
    page.locator("text=is not among them").wait_for()


def test_at_400_pixels_the_score_comes_first_and_every_attempt_is_in_reach(page, url):
    page.set_viewport_size({"width": 400, "height": 700})
    page.goto(f"{url}#view=trials")
    page.locator(".attempt").first.wait_for()
    boxes = [each.bounding_box() for each in page.locator(".attempt").all()]
    score = page.locator(".scores td:nth-child(2)").first.bounding_box()
    assert len(boxes) == 3 and all(box["x"] + box["width"] <= 400 for box in (score, *boxes))
    assert score["y"] < 200 and page.evaluate("document.documentElement.scrollWidth") <= 400


def check_real(page, workdir, file):
    """Every logged metric has its chart, and a training trial its credit."""
    rows = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    page.goto(file.as_uri())
    page.locator("figure[data-ink]").first.wait_for(state="attached")
    captions = {text.split()[0] for text in page.locator("figcaption").all_text_contents()}
    assert captions == {name for row in rows for name in row} - {"step"}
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
    assert page.locator("figcaption", has_text="train/env_length").count() == 1
