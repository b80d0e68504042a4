"""Real ALFWorld games, against recorded walkthroughs."""

import importlib.util
import json
import shutil

import pytest

from envs_jax.host.alfworld import ALFWorld
from lamer_jax import evaluate, load_config

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("alfworld"), reason='needs pip install ".[alfworld]"'
)


@pytest.fixture
def data(recordings):
    return recordings.parent / "alfworld"


@pytest.mark.slow
def test_all_games_are_won_through_the_bridge(data, small_folder, monkeypatch, tmp_path):
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))  # Importing the package makes that folder.
    rows = list(map(json.loads, (data / "walkthroughs.jsonl").read_text().splitlines()))
    turns = [len(row["steps"]) for row in rows]
    settings = {
        "env.name": "custom",
        "env.entry": "tests.helpers.text_envs:Walkthrough",
        "env.timeout": 300,
    }
    settings |= {"env.args": {"data": str(data)}, "model.name": small_folder}
    settings |= {"trial.attempts": 1, "trial.turns": max(turns), "eval.split": "all"}
    settings |= {"eval.tasks": 12, "reply.max_tokens": 64, "rollout.lanes": 2}
    row = evaluate(load_config("alfworld_smol", settings), progress=False)
    assert (row["eval/pass@1"], row["eval/reward"], len(rows)) == (1, 10, 12)
    assert row["eval/turns"] == pytest.approx(sum(turns) / 12)
    assert [row[f"eval/{kind}/trials"] for kind in ALFWorld.kinds] == [2] * 6
    assert [row[f"eval/{kind}/pass@1"] for kind in ALFWorld.kinds] == [1] * 6


def test_four_kinds_train_and_six_are_tested(data):
    env = ALFWorld(data, "valid_seen")
    train, test = env.tasks("train"), env.tasks("test")
    assert sorted(map(env.kind, train)) == ["clean", "heat", "look", "pick"]
    assert sorted(map(env.kind, test)) == sorted(env.kinds) and not set(train) & set(test)
    with pytest.raises(ValueError, match="cannot both train and validate"):
        env.tasks("validation")


def test_missing_and_cut_files_are_named(data, tmp_path):
    with pytest.raises(ValueError, match=r"holds no ALFWorld game\. Run `alfworld-download`"):
        ALFWorld(tmp_path)
    with pytest.raises(ValueError, match="train holds no usable game"):
        ALFWorld(data).tasks("train")
    env = ALFWorld(shutil.copytree(data, tmp_path / "copy", copy_function=shutil.copyfile))
    env.games[-1].write_bytes(env.games[-1].read_bytes()[:500])
    with pytest.raises(ValueError, match=f"{env.games[-1]} is no game"):
        env.tasks("test")
