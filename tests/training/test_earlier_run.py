"""`train.init_from`: a run that starts from an earlier run's weights."""

import numpy as np
import pytest

from lamer_jax import LamerError, Run, train
from lamer_jax.algorithm.build import assemble
from tests.helpers import fakes
from tests.helpers.commands import stored
from tests.helpers.small_model import english_config


def test_a_run_starts_from_anothers_weights_and_then_needs_it_no_more(faked, tmp_path):
    first, second = tmp_path / "runs" / "first", tmp_path / "runs" / "second"
    train(fakes.config(), first, progress=False)
    settings = {"train.init_from": first, "train.init_step": 9, "env.size": 6}
    settings |= {"credit.estimator": "ppo", "train.steps": 0}
    assert train(fakes.config(settings), second, progress=False)[0]["init_from/step"] == 9
    old, new = stored(first, 9), stored(second, 0)
    assert (new["norm.weight"] == old["norm.weight"]).all() and old["norm.weight"][0] > 0.25
    assert (new["value_head.weight"] == 0.25).all()  # as the fake model starts
    known = assemble(fakes.config()).model.source.vocabulary.spellings
    words = assemble(fakes.config({"env.size": 6})).model.source.vocabulary.spellings
    taken = new["embed_tokens.weight"][:, 0] == old["norm.weight"][0]
    assert taken.tolist() == [word in known for word in words] and not taken.all()

    for changes, message in [
        ({"model.scratch.layers": 2}, "holds another model"),
        ({"train.init_step": 1}, r"Choose from \[9, 12\]"),
        ({"train.init_from": tmp_path / "none"}, "not a run's workdir"),
    ]:
        with pytest.raises(LamerError, match=f"train.init_from: .*{message}"):
            train(fakes.config(settings | changes), tmp_path / "third", progress=False)
    assert not (tmp_path / "third").exists()
    (tmp_path / "runs" / "first").rename(tmp_path / "first")  # for all that it knows, another
    assert len(train(fakes.config(settings | {"train.steps": 2}), second, progress=False)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_a_pretrained_model_starts_from_an_earlier_run(small_folder, tmp_path, rank):
    settings = {"model.lora.rank": rank, "train.steps": 1, "eval.every": None}
    train(english_config(small_folder, settings), tmp_path / "a", progress=False)
    config = english_config(small_folder, settings | {"train.init_from": tmp_path / "a"})
    rows = train(config, tmp_path / "b", progress=False)
    assert rows[1]["train/logprob_gap"] < 1e-4
    with Run(config, tmp_path / "c", progress=False) as run:
        run.train(0)
    np.testing.assert_equal(stored(tmp_path / "c", 0), stored(tmp_path / "a", 1))
