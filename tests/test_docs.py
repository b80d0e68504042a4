"""The manual's examples and links, and the notebooks."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import lamer_jax
from lamer_jax import Config, load_config
from lamer_jax.cli.main import main
from lamer_jax.config import keys
from lamer_jax.config.files import read_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_tables_of_keys_are_those_of_the_types(capsys):
    assert main(["keys"]) == 0
    page = (ROOT / "docs" / "configuration.md").read_text()
    assert page.endswith(capsys.readouterr().out), "Replace its tables with those of `lamer keys`."
    listed = dict(re.findall(r"^\| `([\w.]+)` \| `([^`]+)` \|", page, re.MULTILINE))
    assert listed.keys() == keys.KEYS.keys() and read_config("minesweeper_tiny", listed) == Config()


def test_the_reference_is_made_from_the_docstrings_of_all_public_names():
    page = runpy.run_path(str(ROOT / "docs" / "reference.py"))["page"]()
    assert page == (ROOT / "docs" / "reference.md").read_text(), "Run docs/reference.py."
    members = [name for name in vars(lamer_jax.Run) if not name.startswith("_")]
    assert all(f"`{name}" in page for name in (*lamer_jax.__all__, *members))
    assert all(getattr(lamer_jax, name).__name__ == name for name in lamer_jax.__all__)


def test_the_manuals_study_is_one(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text(blocks(ROOT / "docs" / "studies.md", "yaml")[0])
    assert main(["study", str(tmp_path / "mine.yaml"), f"--out={tmp_path}", "--list"]) == 0
    assert "needs 12 runs" in capsys.readouterr().err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_name_real_settings(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for path, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            titles = re.findall("^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], anchor
    for line in "".join(blocks(page, "bash")).replace("\\\n", " ").splitlines():
        if preset := re.search(r"--config=(\w+)(\s|$)", line):
            load_config(preset[1], dict(re.findall(r"--config\.([\w.]+)=([^\s']+)", line)))


RECIPES = blocks(ROOT / "docs" / "recipes.md", "python")
VARIATIONS = blocks(ROOT / "docs" / "variations.md", "python")
APART = ("recipes.md", "variations.md", "tutorial.md")
SCRIPTS = {p.name: "\n".join(blocks(p, "python")) for p in PAGES if p.name not in APART}
SCRIPTS |= {f"recipe {number}": code for number, code in enumerate(RECIPES, 1)}
SCRIPTS |= {f"variation {number}": code for number, code in enumerate(VARIATIONS, 1)}


def test_a_recipe_is_short():
    assert RECIPES and max(len(code.splitlines()) for code in RECIPES) <= 25
    assert len(VARIATIONS) == 5 and max(len(code.splitlines()) for code in VARIATIONS) <= 30


def numbers(text):
    return [float(number) for number in re.findall(r"(?<![\w@.])-?\d+\.?\d*(?:e-?\d+)?", text)]


def explores_more(out):
    """LaMer's most frequent first action is the sign, and that of `memory_rl` is not."""
    lamer, memory_rl = re.findall(r"^action\n(\w+)", out, re.MULTILINE)
    return lamer == "sign" != memory_rl


def learns_with_pure_functions(out):
    learned, _, of_seeds, norm, first_turn = numbers(out)
    return learned > 0.95 and of_seeds > 0.6 and norm > 0 and first_turn < 1e-4


def keeps_a_useful_note(out):
    wins, *prompt_tokens = numbers(out)
    return wins > 2.5 and len(set(prompt_tokens[2:])) == 1 and len(prompt_tokens) == 6


# What the text around an example says that it prints.
CLAIMS = {
    "core.md": learns_with_pure_functions,
    "environments.md": lambda out: numbers(out)[-3:] == pytest.approx([0.87, 0.9, 0.9], abs=0.06),
    "between-attempts.md": lambda out: "tried: 1" in out and "tried: 2" in out,
    "variation 1": lambda out: numbers(out)[0] < 0.1 and min(numbers(out)[1:]) > 0.9,
    "variation 2": lambda out: numbers(out)[0] < 0.1 and min(numbers(out)[1:]) > 0.9,
    "variation 3": keeps_a_useful_note,
    "variation 4": lambda out: numbers(out)[0] < 0.25 and numbers(out)[1] > 0.6,
    "variation 5": lambda out: numbers(out)[1] > numbers(out)[0] + 0.08,
    "recipe 1": lambda out: float(out) == pytest.approx(1, abs=0.1),
    "recipe 3": lambda out: (
        float(out) == pytest.approx(3 / 10 * load_config("minesweeper_tiny").optim.learning_rate)
    ),
    "recipe 4": lambda out: numbers(out)[0] == 0.75,
    "recipe 7": lambda out: numbers(out)[0] < load_config("minesweeper_tiny").train.steps,
    "recipe 8": explores_more,
    "recipe 10": lambda out: numbers(out)[0] > 0.9 and re.search(r"Task id: 'q\d+'", out),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.heavy] if name.startswith(("core", "var")) else [])
        for name, code in SCRIPTS.items()
        if code
    ],
)
def test_a_pages_python_runs_and_prints_what_the_page_claims(name, tmp_path):
    (tmp_path / "page.py").write_text(SCRIPTS[name])
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert name not in CLAIMS or CLAIMS[name](done.stdout), done.stdout


def test_the_notebook_of_the_pure_functions_has_the_examples_of_their_page():
    notebook = json.loads((ROOT / "experiments/notebooks/4_pure_functions.ipynb").read_text())
    cells = ["".join(cell["source"]) + "\n" for cell in notebook["cells"]]
    assert set(blocks(ROOT / "docs" / "core.md", "python")) <= set(cells)


@pytest.mark.slow
def test_the_commands_of_a_run_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    for line in blocks(ROOT / "docs" / "runs.md", "bash")[0].splitlines():
        assert main(shlex.split(line, comments=True)[1:]) == 0, line
    assert {"report.html", "trial.gif", "a.parquet", "models", "runs"} == set(os.listdir())
    assert "## Attempt 1, turn 1" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.heavy
def test_the_tutorial(tmp_path):
    page = ROOT / "docs" / "tutorial.md"
    (tmp_path / "doors.py").write_text(blocks(page, "python")[0])
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = ["bash", "-euc", "\n".join(blocks(page, "bash"))]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    assert re.search(r"Attempt 1, turn 1(.|\n)*<action>sign</action>(.|\n)*won in", done.stdout)
    assert re.search(r"\| pass@3 \| (1\.0|0\.9).*\[\+0\.[2-9]", done.stdout), done.stdout
    assert (tmp_path / "models" / "doors" / "config.json").exists()


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "check"),
    [
        (
            "1_train_and_inspect",
            "metrics['eval/pass@3'][0] < 0.2 and scores['own']['eval/pass@3'] "
            "> max(0.45, scores['blank']['eval/pass@3'] + 0.1)",
        ),
        (
            "2_game_and_advantage",
            "scores['gigpo']['eval/pass@3'] > scores['untrained']['eval/pass@3'] + 0.15 "
            "and scores['gigpo']['train/loss'] != scores['reinforce']['train/loss']",
        ),
        ("3_benchmark_environments", "rates.shape[0] == 2 and (rates > 0).all(axis=None)"),
        ("4_pure_functions", "held_out.won.any(-1).mean() > 0.95 and curves.shape == (8, 100)"),
    ],
)
def test_a_notebook_runs(tmp_path, name, check):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    notebook = nbformat.read(ROOT / "experiments" / "notebooks" / f"{name}.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell(f"assert {check}"))
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=1200)
    shown = {
        kind for c in notebook.cells for o in c.get("outputs", ()) for kind in o.get("data", ())
    }
    assert ("image/png" if name[0] in "34" else "text/html") in shown
