"""The best checkpoint: which metric may choose it, and that it is kept."""

import numpy as np
import pytest

from lamer_jax import LamerError, evaluate, export, load_config, train
from lamer_jax.config.overrides import with_overrides
from tests.helpers import fakes
from tests.helpers.commands import saved

BEST = {"eval.split": "validation", "checkpoint.best": "eval/pass@1", "checkpoint.keep": 1}
BEST |= {"eval.every": 1, "checkpoint.every": 100}


@pytest.mark.parametrize(("mode", "choose"), [("max", np.argmax), ("min", np.argmin)])
def test_the_best_checkpoint_outlasts_later_ones_and_a_resume(faked, tmp_path, mode, choose):
    for steps in (5, 12):
        config = fakes.config(BEST | {"checkpoint.best_mode": mode, "train.steps": steps})
        rows = train(config, run := tmp_path / "run", progress=False)
        best = choose([row["eval/pass@1"] for row in rows])
        assert saved(run) == sorted({best, steps})
    assert best < 12 and export(run, tmp_path / "model", "best") == best
    tested = load_config(run / "config.yaml", {"eval.split": "test"})
    tested = with_overrides(tested, {"loss.function": "gone:loss"})  # It is not needed.
    assert evaluate(tested, run, "best", progress=False)["step"] == best
    with pytest.raises(LamerError, match="would now lose it"):
        train(with_overrides(config, {"checkpoint.best": None, "train.steps": 13}), run)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eval.split": "test"}, "on the split test"),
        (
            {"eval.suites": "[{name: t, eval.split: test}]", "checkpoint.best": "eval/t/reward"},
            "test",
        ),
        ({"train.mix": "[{name: a}, {name: b, eval.split: all}]"}, "on the split all"),
        ({"eval.every": None}, "needs evaluations"),
        ({"checkpoint.best": "eval/rewrd"}, "Did you mean eval/reward"),
    ],
)
def test_the_best_is_chosen_only_by_a_metric_of_validation(faked, tmp_path, changes, message):
    with pytest.raises(LamerError, match=message):
        train(fakes.config(BEST | changes), tmp_path, progress=False)
