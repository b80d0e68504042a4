"""The code that a workdir names runs only with the user's consent."""

import shutil
import sys
from pathlib import Path

import pytest

import lamer_jax
from lamer_jax import LamerError, Run
from lamer_jax.cli.main import main
from lamer_jax.config import trust
from lamer_jax.storage.workdir import Workdir


def stored(folder, text):
    folder.mkdir(exist_ok=True)
    (folder / "format.json").write_text('{"version": 1}')
    (folder / "config.yaml").write_text(f"extends: text_tiny\n{text}\n")
    return folder


def test_a_workdirs_code_runs_only_if_it_is_named_trusted_or_the_users_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("marking.py").write_text("open('mark', 'w').close()\n")
    theirs = stored(tmp_path / "theirs", "env.entry: marking:Game")
    calls = [
        lambda: lamer_jax.evaluate(None, theirs),
        lambda: lamer_jax.export(theirs, "model"),
        lambda: lamer_jax.compare(theirs, theirs),
        lambda: lamer_jax.Agent.load(theirs),
        lambda: Run.load(theirs),
        lambda: Run(theirs / "config.yaml", theirs),
        lambda: lamer_jax.study(config=theirs / "config.yaml", seeds=[0]),
    ]
    for call in calls:
        with pytest.raises(LamerError, match="--trust-remote-code"):
            call()
    assert main(["play", f"--workdir={theirs}"]) == 2 and not Path("mark").exists()
    assert main(["eval", f"--workdir={theirs}", "--trust-remote-code"]) == 2
    assert Path("mark").exists()

    for hidden in (
        "env: {entry: 'envs_jax.host:Dataset', args: {grader: 'marking:grade'}}",
        "{extends: minesweeper_tiny, train.steps: 0, loss.function: 'marking:loss'}",
    ):
        other = stored(tmp_path / "other", hidden)
        if "extends" in hidden:
            (other / "config.yaml").write_text(hidden)
        with pytest.raises(LamerError, match="--trust-remote-code"):
            lamer_jax.compare(other, other)

    own = Workdir(theirs).config_here({"env.entry": "marking:Game"})
    trust.remember([own])
    assert Workdir(shutil.copytree(theirs, "moved")).config_here() == own
    with pytest.raises(LamerError, match="with these arguments"):
        Workdir(stored(theirs, "env: {entry: 'marking:Game', args: {a: 1}}")).config_here()
    shutil.copy("marking.py", "moved")
    monkeypatch.chdir("moved")
    with pytest.raises(LamerError, match="inside that workdir"):
        Workdir(".").config_here(trust_remote_code=True)
