"""The best checkpoint, a callback, an earlier run's weights, and options of evaluation."""

import fakes
import jax
import numpy as np
import pytest
import transformers
from commands import stored, untimed
from small_model import english_config

from lamer_jax import LamerError, Run, evaluate, export, load_config, report, train
from lamer_jax.cli.main import main
from lamer_jax.config.files import with_overrides
from lamer_jax.experiment.programs import Experiment
from lamer_jax.rollout.policy import log_policy
from lamer_jax.tools.play import ByHand

BEST = {"eval.split": "validation", "checkpoint.best": "eval/pass@1", "checkpoint.keep": 1}
BEST |= {"eval.every": 1, "checkpoint.every": 100}


@pytest.fixture
def faked(monkeypatch):
    fakes.install(monkeypatch)


def saved(workdir):
    return sorted(int(path.name) for path in (workdir / "checkpoints").iterdir())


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


def test_evaluation_can_be_turned_off(faked, tmp_path, capsys):
    for steps in (5, 12):
        rows = train(fakes.config({"eval.every": None, "train.steps": steps}), tmp_path / "a")
    assert [row["step"] for row in rows] == list(
        range(13)
    ) and "Warn" not in capsys.readouterr().err
    assert not any(key.startswith("eval/") for row in rows for key in row)
    assert report(tmp_path / "a", tmp_path / "a.html").exists()
    assert main(["eval", f"--workdir={tmp_path / 'a'}", "--step=best"]) == 2
    assert "Train with checkpoint.best set" in capsys.readouterr().err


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


def test_a_run_starts_from_anothers_weights_and_then_needs_it_no_more(faked, tmp_path):
    first, second = tmp_path / "runs" / "first", tmp_path / "runs" / "second"
    train(fakes.config(), first, progress=False)
    settings = {"train.init_from": first, "train.init_step": 9, "env.size": 6}
    settings |= {"credit.estimator": "ppo", "train.steps": 0}
    assert train(fakes.config(settings), second, progress=False)[0]["init_from/step"] == 9
    old, new = stored(first, 9), stored(second, 0)
    assert (new["norm.weight"] == old["norm.weight"]).all() and old["norm.weight"][0] > 0.25
    assert (new["value_head.weight"] == 0.25).all()  # as the fake model starts
    known = Experiment(fakes.config()).source.vocabulary.spellings
    words = Experiment(fakes.config({"env.size": 6})).source.vocabulary.spellings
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


def test_a_temperature_of_0_is_greedy():
    sampling = load_config("minesweeper_tiny", {"eval.temperature": 0}).eval.sampling
    logits, allowed = np.float32([1, 5, 3, 2.9999]), np.array([1, 0, 1, 1], bool)
    policy = jax.jit(log_policy, static_argnums=2)(logits, allowed, sampling)
    assert np.exp(policy).tolist() == [0, 0, 1, 0]


def test_a_system_message_is_put_as_the_template_puts_it_and_stays_text(model_name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    with ByHand(english_config(model_name, {"prompt.system": "Be bold.\n"}), 1) as game:
        words = game._dialogue.vocabulary
        assert game.prompt.startswith(words.decode(words.before))
    chat = [{"role": "system", "content": "Be bold."}, {"role": "user", "content": "Go"}]
    text = tokenizer.apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    assert [*words.before, *words.encode("Go"), *words.after] == tokenizer.encode(text)
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert words.with_system("<|im_end|>").before.count(end) == words.before.count(end) == 1
