"""A user's callback, which can log, stop a run or fail."""

import pytest

from lamer_jax import LamerError, Run, train
from tests.helpers import fakes
from tests.helpers.commands import saved, untimed


def enough(metrics, trials):
    return {"wins": trials.won.sum(), "stop": metrics["step"] == 5}


def test_a_callback_logs_and_stops_at_a_step_that_is_evaluated_and_saved(faked, tmp_path):
    config = fakes.config({"train.callback": enough})
    rows = train(config, tmp_path, progress=False)
    assert rows[-1]["step"] == saved(tmp_path)[-1] == 5 and "eval/pass@3" in rows[-1]
    assert [row["callback/wins"] for row in rows[1:]] == [32 * r["train/pass@3"] for r in rows[1:]]
    seen = []
    with Run(config, tmp_path, progress=False) as run:
        run.train(3, lambda metrics, trials: seen.append("eval/pass@1" in metrics))
    assert seen == [False, False, True]


@pytest.mark.parametrize(
    ("callback", "message"),
    [(lambda m, t: 1 / 0, "raised ZeroDivisionError"), (lambda m, t: {"a": "b"}, "of numbers")],
)
def test_a_callback_that_fails_loses_nothing(faked, tmp_path, callback, message):
    with pytest.raises(LamerError, match=f"{message}.*resumes from step 1"):
        train(fakes.config(), tmp_path, False, callback)
    assert saved(tmp_path) == [1] and len(untimed(tmp_path)) == 2
    with pytest.raises(LamerError, match=r"must be a function of \(metrics, trials\)"):
        train(fakes.config(), tmp_path, False, lambda metrics: None)
