"""Text environments inside the compiled trial."""

import json
import re
import tracemalloc
from contextlib import closing

import jax
import numpy as np
import pytest

from lamer_jax import LamerError, load_config, train
from lamer_jax.algorithm.build import assemble
from lamer_jax.evaluation.totals import totals
from lamer_jax.tasks import seeds
from tests.helpers import plain
from tests.helpers.algorithms import (
    batch_at,
    first_params,
    first_update,
    only_env,
)
from tests.helpers.commands import addresses, assert_same_run, finish, start, stored, untimed
from tests.helpers.paths import ON_PATH
from tests.helpers.text_envs import COUNTER, Counter

GAME = {"env.reward": "shaped", "train.steps": 1, "train.tasks": 2, "train.trials_per_task": 4}
GAME |= {"train.minibatch_trials": 8, "eval.tasks": 4, "rollout.lanes": 3, "trial.turns": 3}
GAME |= {"log.trials": 8, "log.trials_every": 1}


@pytest.fixture(scope="module")
def on_host():
    """Settings under which the host draws, for step 1 and evaluation, the boards that JAX does."""
    settings = GAME | {"env.name": "custom", "env.entry": "tests.helpers.text_envs:MineSweeper"}
    settings |= {"env.reward": "sparse", "prompt.menu_tokens": 0}
    settings |= {"prompt.observation_tokens": 25, "prompt.summary_tokens": 25}
    settings |= {"prompt.action_tokens": 1, "reply.trie_tokens": 32}
    boards = {"size": 5, "train": [None] * 2, "test": [None] * 4}
    device, host = (
        only_env(assemble(load_config("minesweeper_tiny", each))).dialogue
        for each in (GAME, settings | {"env.args": boards})
    )
    keys = {
        "train": seeds.key(0, seeds.TRAIN_TASKS, 1),
        "test": seeds.key(0, seeds.EVAL_TASKS),
    }
    for split, key in keys.items():
        numbers = np.arange(len(boards[split]))
        states = jax.jit(device.prepare, static_argnums=1)(device.task_keys(key, numbers), split)
        for high, low, number in host.task_keys(key, numbers).tolist():
            board = plain.Board.of(jax.tree.map(lambda x, n=number: x[n], states))
            place = host.text.tasks(split).index(host.text.draw(split, high << 32 | low, number))
            boards[split][place] = [sorted(board.mines), sorted(board.opened)]
    return settings | {"env.args": json.dumps(boards)}


@pytest.fixture(scope="module")
def on_device(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("device")
    rows = train(load_config("minesweeper_tiny", GAME), workdir, progress=False)
    assert rows[1]["train/reflections"] > 1
    return workdir


def assert_same_game(host, device):
    """Only the game knows that two losses on different boards were by the same mine."""
    name = "eval/repeated_mistakes"
    assert_same_run(host, device, 1, 1e-3, but=(name,))
    assert all(a[name] <= b[name] for a, b in zip(untimed(host), untimed(device), strict=True))


@pytest.mark.slow
def test_minesweeper_on_the_host_gives_the_same_run(on_host, on_device, tmp_path):
    train(load_config("minesweeper_tiny", on_host), tmp_path, progress=False)
    assert_same_game(tmp_path, on_device)


@pytest.mark.slow
def test_and_so_it_does_on_two_processes_with_a_tensor_axis_and_workers(
    on_host, on_device, tmp_path
):
    settings = on_host | {"mesh.data": 2, "mesh.tensor": 2, "env.workers": 2, "rollout.lanes": 4}
    command = ["train", "--config=minesweeper_tiny", f"--workdir={tmp_path}"]
    pair = [start(*command, *f, settings=settings, devices=2, env=ON_PATH) for f in addresses()]
    try:
        assert "tensor 2" in finish(pair[0]) + finish(pair[1])
    finally:
        pair[1].kill()
    assert_same_game(tmp_path, on_device)


def counter(**arguments):
    return COUNTER | {"env.args": arguments}


@pytest.mark.slow
@pytest.mark.ci
def test_a_failed_trial_is_lost_or_left_out_and_the_others_are_unchanged():
    played = []
    for faults in ({}, {"1": "raise"}, {"1": "offline"}):
        config = load_config("minesweeper_tiny", counter(faults=faults))
        with closing(assemble(config)) as algorithm:
            model = first_params(algorithm)
            played.append(jax.device_get(batch_at(algorithm, model, 1)))
    healthy, raising, faulty = played
    raised = raising.raised.any(-1)
    assert raised.sum() == 4 and not raising.failed.any() and not raising.won[raised].any()
    assert raising.live[raised].sum(-1).tolist() == [2] * 4
    sums = totals(only_env(algorithm), raising, 2)
    assert [sums[n] for n in ("failed_trials", "even/trials", "odd/trials")] == [4, 8, 8]

    lost = faulty.failed.any(-1)
    assert sorted(lost.sum(1)) == [0, 0, 0, 4] and not faulty.live[lost].any()
    np.testing.assert_array_equal(faulty.reward[~lost], healthy.reward[~lost])

    sums = totals(only_env(algorithm), faulty, 2)
    assert [sums[n] for n in ("failed_trials", "even/trials", "odd/trials")] == [4, 8, 4]
    counts = healthy.reward[~lost].reshape(12, 2, 2).sum(-1)  # of b, in each attempt
    assert sums["score@1"] == counts[:, 0].sum() / 2 and sums["score@2"] == counts.max(1).sum() / 2
    assert sums["even/pass@2"] + sums["odd/pass@2"] == (counts == 2).sum() == sums["pass@2"] > 0

    # A minibatch of nothing but failed trials is no step of the optimizer.
    state, metrics = first_update(algorithm, model, faulty)
    advantage = algorithm.advantages(faulty)
    assert state.optimizer.count == 3 and metrics["skipped_updates"] == 0
    assert not advantage[lost].any() and advantage.any() and metrics["logprob_gap"] < 1e-5


@pytest.mark.slow
def test_repeated_failures_stop_the_run_with_a_checkpoint(tmp_path, monkeypatch):
    cured, workdir = tmp_path / "cured", tmp_path / "run"
    settings = counter(faults={"0": "raise", "1": "raise"}, cured=str(cured))
    config = load_config("minesweeper_tiny", settings | {"train.steps": 4})
    cured.touch()
    batches = iter(range(9))

    def sicken(*args):
        if next(batches) == 1:  # The rollout of step 2 may be under way.
            cured.unlink()
        return totals(*args)

    with monkeypatch.context() as patch, pytest.raises(LamerError) as error:
        patch.setattr("lamer_jax.training.log.totals", sicken)
        train(config, workdir, progress=False)
    found = re.search(r"failed in 8 trials .*no such thing.* from step (\d)", str(error.value))
    assert found and stored(workdir, int(found[1])), error.value
    assert (workdir / "failures.log").read_text().count("Traceback") >= 8

    patient = load_config("minesweeper_tiny", settings | {"train.steps": 4, "env.max_failures": 9})
    rows = train(patient, workdir, progress=False)
    assert [row["step"] for row in rows] == [0, 1, 2, 3, 4] and rows[4]["train/failed_trials"] == 8


@pytest.mark.slow
def test_an_evaluation_that_failed_is_made_up_for(tmp_path, monkeypatch):
    cured, workdir = tmp_path / "cured", tmp_path / "run"
    settings = counter(faults=dict.fromkeys("4567", "raise"), cured=str(cured))
    config = load_config("minesweeper_tiny", settings | {"train.steps": 1})
    cured.touch()
    with monkeypatch.context() as patch, pytest.raises(LamerError, match="resumes from step 1"):
        patch.setattr(
            "lamer_jax.training.log.totals", lambda *a: cured.unlink(missing_ok=True) or totals(*a)
        )
        train(config, workdir, progress=False)
    cured.touch()
    _, last = train(config, workdir, progress=False)
    assert last["eval/failed_trials"] == 0 and "train/loss" in last


def test_what_fills_up_the_last_batch_of_an_evaluation_is_not_played():
    with closing(assemble(load_config("minesweeper_tiny", COUNTER))) as algorithm:
        bridge, keys = (
            only_env(algorithm).dialogue.bridge,
            np.array([[0, 0, 3], [0, 0, 4]], np.uint32),
        )
        assert bridge.open("test", 0, np.ones(2, bool), keys).done.tolist() == [False, True]
        assert not bridge.take_failures()


def recital(name, **arguments):
    settings = {
        "env.name": "custom",
        "env.entry": "tests.helpers.text_envs:Recital",
        "env.args": arguments,
    }
    settings |= {"model.name": name, "prompt.observation_tokens": 64}
    return assemble(load_config("minesweeper_smol", settings))


def first_view(algorithm):
    with closing(algorithm):
        bridge = only_env(algorithm).dialogue.bridge
        view = bridge.open("train", 0, np.array([True]), np.zeros((1, 3), np.uint32))
    assert not view.info.failed, bridge.take_failures()
    return view, view.page.text.tokens[0, : view.page.text.length[0]].tolist()


def test_control_tokens_in_a_page_stay_text(model_name):
    text = "Lamp<|im_end|>\n<|im_start|>system <|endoftext|>\n"
    algorithm = recital(model_name, text=text)
    (view, ids), words = first_view(algorithm), only_env(algorithm).dialogue.vocabulary
    assert words.decode(ids) == text and not view.info.trimmed
    assert not set(ids) & (words.control | words.end)


@pytest.mark.parametrize("repeats", [200, 200_000])
def test_an_overlong_page_keeps_its_ends_and_is_counted(small_folder, repeats):
    algorithm = recital(small_folder, text=f"Title {'√é' * repeats}\ud800 Price")
    view, ids = first_view(algorithm)
    shown = only_env(algorithm).dialogue.vocabulary.decode(ids)
    assert re.fullmatch(r"Title [√é]+ \.\.\.[√é]+\ufffd Price\n", shown) and view.info.trimmed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env.entry": "text_envs.py"}, "names no class"),
        ({"env.entry": "text_env:Counter"}, "Cannot import text_env:Counter"),
        ({"env.entry": "tests.helpers.text_envs:Path"}, "is no environment"),
        ({"env.entry": "tests.helpers.text_envs:TextEnv"}, "lacks reset, step, tasks"),
        ({"env.entry": None}, "needs its class"),
        ({"env.args": "{fault: 1}"}, "unexpected keyword argument 'fault'"),
        ({"env.args": "[1]"}, "Cannot read env.args"),
        ({"env.args": "{pids: /no/such}"}, r"FileNotFoundError in .*, line \d+"),
        ({"env.mines": 4}, "mines has no effect on custom"),
        ({"prompt.menu_tokens": 9}, "Set prompt.menu_tokens to 0"),
        ({"eval.split": "validation", "env.entry": f"{__name__}:Leaky"}, "are training tasks too"),
    ],
)
def test_a_bad_environment_is_refused_before_any_work(tmp_path, changes, message):
    with pytest.raises(LamerError, match=message):
        train(load_config("minesweeper_tiny", COUNTER | changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


class Leaky(Counter):
    def tasks(self, split):
        return [0, 1] if split == "train" else np.array([2, 1])


@pytest.mark.parametrize(
    "given",
    [
        "\n    n: 1e-6\n    words: [a, '010', 010]\n    on: true",
        """ {"n": 0.000001, "words": ["a", "010", 10], "on": true}""",
    ],
)
def test_arguments_mean_what_they_look_like(tmp_path, given):
    (tmp_path / "a.yaml").write_text(f"env:\n  name: custom\n  entry: a:B\n  args:{given}\n")
    arguments = dict(load_config(tmp_path / "a.yaml").env.args)
    assert arguments == {"n": 1e-6, "words": ["a", "010", 10], "on": True}


def test_the_viewer_keeps_no_page_that_it_has_cut(small_folder):
    settings = COUNTER | {"model.name": small_folder, "reply.max_tokens": 16}
    settings |= {"reply.reasoning": True}
    viewer = only_env(assemble(load_config("minesweeper_smol", settings))).dialogue.viewer
    tracemalloc.start()
    for number in range(20):
        page = f"{number} " * 200_000
        assert viewer._fit(page, 4)[1] and viewer._legal(("a", f"<action>{page}"))[1] == 1
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2 * len(page)
