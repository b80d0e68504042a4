"""Graders that set an alarm, and which of their results count as a win."""

import inspect
import re
import signal

import numpy as np
import pytest

from envs_jax.host import Dataset
from envs_jax.host.pool import NEEDS_PROCESS, Pool
from envs_jax.host.serving import Failure, Request
from tests.helpers.parity import write

returned = None


def as_told(row, reply):
    return returned


def timed(row, reply):
    """Like a grader around math-verify."""
    try:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
    except ValueError:
        return 0.0
    return 1.0


def test_a_grader_that_sets_an_alarm_moves_to_a_process_or_is_refused(tmp_path, monkeypatch):
    module = tmp_path / "timed_grader.py"
    module.write_text("import signal\n" + inspect.getsource(timed))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("__main__.timed", timed, raising=False)
    answers = []
    for grader in ("timed_grader:timed", "__main__:timed"):
        arguments = {"grader": grader, "data": str(write(tmp_path / "a.jsonl"))}
        pool = Pool("envs_jax.host:Dataset", arguments, 0, 60)
        answers += pool.play([Request(0, 0, ["1"])])
        pool.close()
    assert not isinstance(answers[0], Failure) and answers[0].won
    assert answers[1] is NEEDS_PROCESS


@pytest.mark.parametrize(
    ("result", "won"),
    [
        *(
            (r, None)
            for r in [(False, 0.3), (False, 1.0), (0.2, 0.2), (1, [True]), (1, 2), (1, "1")]
        ),
        *((r, True) for r in [(0.5, True), (1, 1), (0.5, np.True_), (1, re.match("a", "a")), 1.0]),
        *((r, False) for r in [(0.5, False), (1, 0), (0, None), (0, np.array(False)), 0.9]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_only_a_truth_value_wins(tmp_path, monkeypatch, result, won):
    monkeypatch.setitem(globals(), "returned", result)
    env = Dataset(f"{__name__}:as_told", str(write(tmp_path / "a.jsonl")))
    env.reset(0)
    if won is None:
        with pytest.raises(RuntimeError, match="TypeError"):
            env.step("a")
    else:
        assert env.step("a").won is won
