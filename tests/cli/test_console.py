"""What reaches the terminal or a redirected log."""

import io
import subprocess
import sys

from lamer_jax import console
from lamer_jax.cli.main import main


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
