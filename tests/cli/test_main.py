"""How the command line reports a bad command, and lists the presets."""

import os
import shlex
import subprocess
import sys

import pytest

from lamer_jax import load_config
from lamer_jax.cli.main import main
from lamer_jax.config.files import presets


def load_text(folder, text, encoding="utf-8"):
    (folder / "mine.yaml").write_bytes(text.encode(encoding))
    return load_config(folder / "mine.yaml")


TINY = "train --config=minesweeper_tiny"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Unknown command"),
        ("train", "Give --config"),
        ("eval", "Give --workdir"),
        ("eval --workdir=nowhere", "not a run's workdir"),
        (f"{TINY} --config.train.step=1", "Did you mean train.steps"),
        (f"{TINY} --config.seed=1 --config.seed 2", "given twice"),
        (f"{TINY} --config.seed", "Missing value"),
        (f"{TINY} --config.train.steps=-1", "greater than or equal to 0"),
        (f"{TINY} '--config.seed 1'", "cannot contain a space"),
        (f"{TINY} --seed=1", "Unknown flag --seed"),
        ("eval --config=minesweeper_tiny --config.sampling.top_k=1", "Use eval.top_k"),
        (f"{TINY} --processes=2", "Give all of --coordinator"),
        (f"{TINY} --config.model.lora.rank=4", "needs a pretrained model"),
        (f"{TINY} --config.model.lora.alpha=4", "no effect without a rank"),
        (f"{TINY} --config.mesh.tensor=3", "must be 1, the number of devices"),
        (f"{TINY} --workdir=https://a/b", "reads as a URL"),
        ("play", "Give --workdir"),
        ("play --config=minesweeper_tiny --task=0", "Choose from 1 to 2048"),
        ("play --config=minesweeper_tiny --step=1", "Give its --workdir"),
        ("play --config=minesweeper_tiny --gif=a.png", "Name a .gif file"),
        ("presets sokoban_tini", "Did you mean sokoban_tiny"),
        (f"{TINY} --config.prompt.wording.act={{n}}", "has no number"),
        (f"{TINY} --config.credit.advantage_function=nowhere:f", "Cannot import nowhere:f"),
        ("export --workdir=a", "and --out"),
        ("export --workdir=a --out=b", "not a run's workdir"),
        ("plan --config=minesweeper_tiny", "Give --topology"),
        ("plan --config=minesweeper_tiny --topology=v5e-16", "Write it like h100:8, v5e:4x4"),
        ("plan --config=minesweeper_tiny --topology=gpu:0x80GB", "not a topology"),
        (f"{TINY} extra", "Unexpected argument"),
        (f"{TINY} --config.env.mines=24", "cannot have 24 mines"),
        (f"{TINY} --config.env.size=2 --config.env.mines=1", "too few layouts"),
        (f"{TINY} --config.prompt.max_tokens=20", "prompt.max_tokens is 20"),
        (f"{TINY} --config.train.tasks=1000000", "the limit is"),
    ],
)
def test_a_bad_command_gets_one_line_and_leaves_nothing(
    tmp_path, monkeypatch, capsys, command, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    assert main(shlex.split(command)) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line
    assert not list(tmp_path.iterdir())


def test_presets_are_listed_and_printed_without_jax(tmp_path, capsys):
    code = "from lamer_jax.cli.main import main; main(['-h']); main(['presets']); import sys; "
    code += "assert not {'jax', 'matplotlib'} & set(sys.modules)"
    listed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert all(f"\n{name} " in listed for name in presets())
    for flags in ([], ["--resolved"]):
        assert main(["presets", "sokoban_tiny", *flags]) == 0
        assert load_text(tmp_path, capsys.readouterr().out) == load_config("sokoban_tiny")
