"""The comparison of `lamer bench train` with its peers. Nothing here judges a speed."""

import copy
import json
import os

import pytest

from lamer_jax.bench import sides, train_cases, train_command, train_report
from lamer_jax.bench.random_folder import write_random_model
from lamer_jax.cli.main import main
from lamer_jax.errors import LamerError
from lamer_jax.model.architecture import Architecture
from tests.helpers.commands import finish, start

STEP = {"replies": 16, "prompt_tokens": 3000, "reply_tokens": 900, "updates": 1}
OURS = {"steps": [dict(STEP), dict(STEP)], "trained_weights": 5000, "devices": 1}
TINY = Architecture(
    vocab=4096, width=32, layers=2, heads=4, kv_heads=2, head_size=8, mlp=48, qk_norm=True
)


@pytest.mark.slow
def test_the_peers_repeat_our_trials_without_a_network(tmp_path):
    pytest.importorskip("trl")
    write_random_model(TINY, tmp_path / "model")
    flags = [f"--model={tmp_path / 'model'}", "--layers=1", "--case=minesweeper", "--json"]
    peers = ["trl", "trl-chat"]
    if "LAMER_TEST_TUNIX" in os.environ:
        peers.append("tunix")
        flags.append(f"--tunix-python={os.environ['LAMER_TEST_TUNIX']}")
    flags.append(f"--against={','.join(peers)}")
    settings = {"model.lora.rank": 4, "reply.max_tokens": 24, "model.dtype": "float32"}
    output = finish(start("bench", "train", *flags, settings=settings, env={"HF_HUB_OFFLINE": "1"}))
    figures = json.loads(output.splitlines()[-1])["cases"]["minesweeper"]["sides"]
    assert list(figures) == ["lamer-jax", *peers]

    def counts(side, key):
        return [step[key] for step in figures[side]["steps"]]

    # The rank, times the inputs and outputs of: q and o, k and v, and the MLP's three matrices.
    factors = 4 * (2 * (32 + 32) + 2 * (32 + 16) + 3 * (32 + 48))
    assert min(counts("lamer-jax", "replies")) > 4  # Some trial has several.
    for peer in peers:
        assert figures[peer]["trained_weights"] == factors
        assert counts(peer, "updates") == [1, 1]
        assert counts(peer, "reply_tokens") == counts("lamer-jax", "reply_tokens")
    assert counts("trl", "prompt_tokens") == counts("lamer-jax", "prompt_tokens")
    assert counts("trl-chat", "prompt_tokens") != counts("lamer-jax", "prompt_tokens")
    ratio = figures["trl"]["step_seconds"] / figures["lamer-jax"]["step_seconds"]
    assert figures["trl"]["ratios"]["step_seconds"] == ratio


@pytest.mark.parametrize("count", STEP)
def test_a_peer_that_does_other_work_gets_no_ratio(count):
    theirs = copy.deepcopy(OURS)
    sides.check_same_work(OURS, theirs, "trl", same_prompts=True)
    theirs["steps"][1][count] += 10
    with pytest.raises(LamerError, match=f"{count.replace('_', ' ')} of step 2"):
        sides.check_same_work(OURS, theirs, "trl", same_prompts=True)


@pytest.mark.parametrize("change", [{"trained_weights": 4000}, {"devices": 4}, {"steps": [STEP]}])
def test_a_peer_with_another_setup_gets_no_ratio(change):
    with pytest.raises(LamerError, match="The sides differ"):
        sides.check_same_work(OURS, OURS | change, "trl-chat", same_prompts=False)


def test_a_step_is_the_median_of_those_after_the_first():
    times = sides.times([50, 59, 61, 64])
    assert times["step_seconds"] == 3
    assert (times["first_step_seconds"], times["two_steps_seconds"]) == (50, 59)


@pytest.mark.parametrize("size", train_cases.SIZES)
@pytest.mark.parametrize("case", train_cases.CASES)
def test_our_side_has_one_update_automatic_sizes_and_no_cache(case, size, tmp_path):
    config = train_cases.case_config(case, size, {"trial.attempts": "4"}, tmp_path)
    assert config.train.minibatch_trials == config.train.trials
    assert config.rollout.lanes == config.train.microbatch_tokens == "auto"
    assert config.cluster.compilation_cache is None
    assert config.trial.attempts == {"questions": 1, "minesweeper": 4}[case]


def test_the_report_names_the_fastest_peer_and_any_late_compiling():
    def side(seconds):
        figures = OURS | sides.times([10, 10 + seconds]) | {"peak_bytes": 2**30}
        return figures | {"ratios": dict.fromkeys(figures, seconds / 2)}

    ours = side(2) | {"steps": [STEP | {"compile_seconds": each} for each in (9, 1.5)]}
    case = {"case": "minesweeper", "size": "small", "model": "m", "layers": 2, "dtype": "float32"}
    case |= {"lora_rank": 16, "trials": 4, "machine": {"device": "a CPU", "cores": 2}}
    case["overrides"] = {"trial.turns": "5"}
    text = train_report.comparison(
        case | {"sides": {"lamer-jax": ours, "a": side(8), "b": side(6)}}
    )
    assert "b, whose step takes 3.00 times ours" in text and "1.5 s of compiling" in text
    assert "trial.turns=5" in text


def test_a_peer_that_fails_leaves_the_figures_of_the_others(monkeypatch, capsys):
    def prepare(task, script, folder, online):
        setting = {"layers": 1, "platform": "cpu", "machine": {"device": "a CPU", "cores": 2}}
        (folder / "figures.json").write_text(json.dumps(setting))

    def measure(task, *_):
        if "trl-chat" in task:
            raise LamerError(f"{task} has failed.")
        steps = [STEP | {"compile_seconds": 0}] * 2
        return OURS | sides.times([10, 12]) | {"peak_bytes": 2**30, "steps": steps}

    monkeypatch.setattr(sides, "run", prepare)
    monkeypatch.setattr(sides, "measure", measure)
    monkeypatch.setattr(train_command, "_peers", lambda *_: ["trl-chat", "trl"])
    assert main(["bench", "train", "--json"]) == 2
    result = json.loads(capsys.readouterr().out)
    assert result["error"] == "Timing trl-chat on minesweeper has failed."
    assert [list(case["sides"]) for case in result["cases"].values()] == [["lamer-jax", "trl"]] * 2


def test_a_missing_peer_is_refused_with_its_extra(monkeypatch, capsys):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert main(["bench", "train", "--against=trl"]) == 2
    assert 'pip install ".[trl]"' in capsys.readouterr().err
