"""Files and text from users: they are bounded, read or refused, and stay text."""

import io
import subprocess
import sys
import tracemalloc

import pytest
from text_envs import COUNTER

from envs_jax.sokoban import read_levels
from lamer_jax import LamerError, console, load_config
from lamer_jax.cli.main import main
from lamer_jax.config.files import flatten, load_by_method
from lamer_jax.experiment.programs import Experiment

LEVELS = [["######", "#@ $.#", "#    #", "######"], [" ####", "##  #", "#@$.#", "#####"]]


def slc(declared="UTF-8", levels=LEVELS):
    lines = [f'<?xml version="1.0" encoding="{declared}"?>', "<SokobanLevels>"]
    lines += ["<Title>Café &amp; #1</Title>", '<LevelCollection Copyright="Me">']
    for rows in levels:
        lines += ['<Level Id="a">', *(f"  <L>{row}</L>" for row in rows), "</Level>"]
    return "\r\n".join([*lines, "</LevelCollection>", "</SokobanLevels>", ""])


@pytest.mark.parametrize(
    ("declared", "encoding"),
    [("UTF-8", "utf-8-sig"), ("ISO-8859-1", "latin-1"), ("UTF-16", "utf-16")],
)
def test_a_collection_in_xml(tmp_path, declared, encoding):
    (tmp_path / "a.slc").write_bytes(slc(declared).encode(encoding))
    assert read_levels(tmp_path / "a.slc") == LEVELS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (slc()[:-30], "not well-formed XML.*line"),
        (slc(levels=[LEVELS[0], ["#####", "#@X.#", "#####"]]), "level 2, row 2: 'X' is not part"),
        (slc(levels=[]), "holds no level"),
        (slc().replace("<Sok", '<!DOCTYPE a [<!ENTITY a "b">]><Sok'), "defines entities"),
    ],
)
def test_bad_xml_is_named(tmp_path, text, message):
    (tmp_path / "a.slc").write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match=message):
        read_levels(tmp_path / "a.slc")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("middle", "warns"),
    [
        ("######\n#A XO#\n######", True),
        ("######\n#A XO#\n#    #\n######", True),
        ("WWWWWW\nWP BTW\nWWWWWW", True),
        ("111111\n120341\n111111", True),
        ("##########\n# Part B #\n##########", False),
        ("**********\n* Easy 2 *\n**********", False),
    ],
)
def test_a_level_in_unknown_symbols_is_not_dropped_in_silence(tmp_path, middle, warns):
    first, second = map("\n".join, LEVELS)
    (path := tmp_path / "a.xsb").write_text(f"{first}\n\n{middle}\n\n{second}\n")
    if not warns:
        assert read_levels(path) == LEVELS
        return
    with pytest.raises(ValueError, match="line 6: this looks like a level in unknown symbols"):
        read_levels(path)


def bomb(leaf, depth):
    doubled = (f"&a{i + 1} [{', '.join([f'*a{i}'] * 10)}]" for i in range(depth))
    return f"[&a0 [{leaf}], {', '.join(doubled)}]"


@pytest.mark.parametrize(
    "text",
    [
        f"env: {{args: {{x: {bomb('x', 9)}}}}}",
        f"env: {{args: {{x: {bomb('x' * 100_000, 5)}}}}}",
        f"env: {{args: '{{x: {bomb('x' * 100_000, 5)}}}'}}",
        f"? {bomb('x', 9)}\n: 1",
        "env: &a {args: *a}",
    ],
    ids=range(5),
)
def test_aliases_are_bounded_before_anything_uses_them(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(LamerError, match=r"too large|a key is a list"):
        load_config(tmp_path / "a.yaml")
    (tmp_path / "b.yaml").write_text(f"gigpo:\n  {text}".replace("\n:", "\n  :"))
    with pytest.raises(LamerError, match=r"too large|a key is a list"):
        load_by_method(str(tmp_path / "b.yaml"))


def test_an_alias_within_bounds_works(tmp_path):
    (tmp_path / "a.yaml").write_text("eval: {every: &n 7}\ncheckpoint: {every: *n}")
    assert load_config(tmp_path / "a.yaml").checkpoint.every == 7


def test_the_bridge_keeps_no_page_that_it_has_cut(small_folder):
    settings = COUNTER | {"model.name": small_folder, "reply.max_tokens": 16}
    bridge = Experiment(load_config("minesweeper_smol", settings)).dialogue.bridge
    tracemalloc.start()
    for number in range(20):
        page = f"{number} " * 200_000
        assert bridge._fit(page, 4)[1] and bridge._legal(("a", f"<action>{page}"))[1] == 1
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2 * len(page)


def test_terminal_escapes_are_shown_and_not_obeyed(tmp_path, capsys):
    (tmp_path / "a.yaml").write_text('"\\e[2Jkey": 1')
    assert main(["train", f"--config={tmp_path / 'a.yaml'}"]) == 2
    console.say("kind \x1b]0;title\x07")
    errors = capsys.readouterr().err
    assert "\\x1b[2Jkey" in errors and "\\x1b]0;title\\x07" in errors and "\x1b" not in errors


def test_what_native_code_prints_is_no_result():
    code = "import ctypes\nfrom lamer_jax import console\nwith console.output_diverted():\n"
    code += "    ctypes.CDLL(None).printf(b'noise')\nprint('result')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("result\n", "noise")


def test_progress_in_a_redirected_log_is_plain_lines(monkeypatch):
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    with console.progress_bar(True, total=3, desc="train") as bar:
        bar.update()
        console.say("a note")
        with console.progress_bar(True, total=2, desc="eval", leave=False, delay=1000) as inner:
            inner.update(2)
        bar.update(2)
    lines = log.getvalue().split("\n")
    assert all(line.isascii() and line.isprintable() for line in lines) and "a note" in lines
    assert "3/3" in lines[-2] and "eval" not in log.getvalue()


PAPER = {"model.name": "Qwen/Qwen3-4B", "trial.attempts": 3, "trial.memory": "both"}
PAPER |= {"credit.gamma_step": 0.95, "credit.gamma_traj": 0.6, "credit.invalid_penalty": 0.5}
PAPER |= {"credit.estimator": "gigpo", "credit.step_weight": 1, "credit.divide_by_std": False}
PAPER |= {"loss.clip_low": 0.2, "loss.clip_high": 0.2, "loss.dual_clip": 3, "loss.kl_weight": 0}
PAPER |= {"loss.entropy_bonus": 0.001, "optim.learning_rate": 1e-6, "optim.weight_decay": 0.01}
PAPER |= {"optim.max_grad_norm": 1, "optim.decay_steps": None, "env.reward": "sparse"}
PAPER |= {"reply.max_tokens": 1024, "reply.reflection_tokens": 1024, "reply.mask": "none"}
PAPER |= {"sampling.temperature": 1, "sampling.top_k": None, "sampling.top_p": 1}
PAPER |= {"eval.tasks": 128, "eval.temperature": 0.7, "eval.top_k": 20, "eval.top_p": 0.8}
PAPER |= {"train.trials_per_task": 8, "prompt.reflect_window": None, "reply.reasoning": True}
BY_GAME = ("trial.turns", "prompt.max_tokens", "train.tasks", "train.steps")
BY_GAME += ("prompt.history_window", "prompt.memory_window")


@pytest.mark.parametrize(
    ("game", "values", "more"),
    [
        ("sokoban", (7, 2048, 16, 300, 2, 2), {"env.boxes": 2, "env.moves_per_turn": 3}),
        ("minesweeper", (7, 2048, 16, 300, 2, 2), {"env.size": 6, "env.mines": 3}),
        ("webshop", (12, 8192, 8, 150, 5, 3), {"env.goals": "synthetic", "env.nouns": "spacy"}),
        ("alfworld", (10, 4096, 8, 150, 10, 10), {"prompt.summary_tokens": 768}),
    ],
)
def test_the_papers_presets_have_the_papers_settings(game, values, more):
    expected = PAPER | dict(zip(BY_GAME, values, strict=True)) | more
    settings = flatten(load_config(f"{game}_qwen3_4b"))
    assert {key: settings[key] for key in expected} == expected
