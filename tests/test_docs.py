"""The manual's examples and links, and the notebooks."""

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
SCRIPTS = {p.name: "\n".join(blocks(p, "python")) for p in PAGES if p.name != "recipes.md"}
del SCRIPTS["tutorial.md"]
SCRIPTS |= {f"recipe {number}": code for number, code in enumerate(RECIPES, 1)}


def test_a_recipe_is_short():
    assert RECIPES and max(len(code.splitlines()) for code in RECIPES) <= 25


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, code in SCRIPTS.items() if code])
def test_a_pages_python_runs(name, tmp_path):
    (tmp_path / "page.py").write_text(SCRIPTS[name])
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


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
    assert ("image/png" if "benchmark" in name else "text/html") in shown
