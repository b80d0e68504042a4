"""What a release has stored or offered still holds. `released/record.py` made the recordings."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from released import dataset_run, mix_run
from released.record import RUNS, public

from lamer_jax import Run, load_config, report, train
from lamer_jax.cli.main import main
from lamer_jax.config import secrets, stored
from lamer_jax.config.files import read_config
from lamer_jax.storage.workdir import Workdir
from tests.helpers.commands import OF_THE_LANES

RELEASE = Path(__file__).parent / "released" / "0.1.0"
FLAGS = {
    "train": "config workdir coordinator processes process_id",
    "eval": "config workdir step player coordinator processes process_id",
    "play": "config workdir step watch task gif",
    "report": "out",
    "study": "config out seeds methods tuned list coordinator processes process_id",
    "export": "workdir out step dtype",
    "plan": "config topology",
    "bench env": "games batch devices levels data products seconds peers json plot",
    "presets": "resolved",
    "keys": "",
}
# What that release's preset had. The metrics that count work depend on them.
SIZES = {"rollout.lanes": 32, "rollout.prefill_lanes": 8, "rollout.prefill_tokens": 24}
SIZES |= {"train.microbatch_tokens": 512, "train.remat": False}


def assert_same_metrics(rows, name):
    """But for times, and for the intervals, which that release took over trials."""
    lines = (RELEASE / f"{name}.jsonl").read_text().splitlines()
    assert len(rows) == 21
    for ours, theirs in zip(rows, map(json.loads, lines), strict=True):
        kept = {k: v for k, v in theirs.items() if not re.search("^time/|pass_low|pass_high", k)}
        assert theirs.keys() <= ours.keys()
        for key, value in kept.items():
            assert ours[key] == (None if value is None else pytest.approx(value, 1e-3, 1e-5)), key


def test_a_released_workdir_opens_and_resumes_to_the_same_metrics(tmp_path):
    workdir = shutil.copytree(RELEASE / "workdir", tmp_path / "run")
    assert "may be too narrow" in report(workdir, tmp_path / "a.html").read_text()
    with Run.load(workdir, progress=False) as run:
        assert run.step == 10 and run.transcripts()[0].steps
        expected = load_config("minesweeper_tiny", SIZES | RUNS["game"] | {"prompt.version": 1})
        assert run.config == expected.model_copy(update={"unset": run.config.unset})
        assert_same_metrics(run.train().metrics, "game")


def test_a_released_run_on_a_dataset_keeps_its_split(tmp_path):
    """That release split by id, so its held-out rows repeat questions of training rows."""
    folder = shutil.copytree(RELEASE.with_name("0.2.0"), tmp_path / "project")
    workdir = Workdir(folder / "workdir")
    before = [trial.task_id for trial in workdir.transcripts(1) if trial.split == "test"]
    settings = dataset_run.SETTINGS | {"env.data": folder / "questions.jsonl", "train.steps": 2}
    row = train(load_config("text_tiny", settings), workdir.path, progress=False)[-1]
    assert [trial.task_id for trial in workdir.transcripts(2) if trial.split == "test"] == before
    assert len(before) == 6 and row["step"] == 2 and row["eval/trained_tasks"] > 0
    assert workdir.config_here().env.version == 1  # Its code is now known to be the user's.


def test_a_released_mix_opens_with_its_config_migrated(tmp_path):
    workdir = Workdir(shutil.copytree(RELEASE.with_name("0.2.0") / "mix", tmp_path / "run"))
    config = workdir.config()
    signs, small = config.train.mix
    assert signs.weight == ((1, 2), (5, 1)) and small.settings["credit.gamma_traj"] == 0.9
    assert config.model.attention == "blockwise_update" and config.env.get("size") is None
    assert {trial.environment for trial in workdir.transcripts(3)} == {"signs", "small"}
    assert "small" in report(workdir.path, tmp_path / "a.html").read_text()
    elsewhere = shutil.copy(workdir.config_file, tmp_path / "copy.yaml")
    assert load_config(elsewhere).train.mix == config.train.mix


@pytest.mark.slow
def test_a_released_mix_resumes_to_the_same_metrics(tmp_path):
    folder = RELEASE.with_name("0.2.0")
    workdir = shutil.copytree(folder / "mix", tmp_path / "run")
    settings = {key: value for key, value in mix_run.SETTINGS.items() if key != "train.attention"}
    settings |= {"trial.memory": "trajectories", "loss.entropy_bonus": 0.5}  # as in that preset
    settings |= {"loss.reflection_entropy_bonus": None}
    rows = train(read_config("signpost_tiny", settings), workdir, progress=False)
    recorded = map(json.loads, (folder / "mix.jsonl").read_text().splitlines())
    for ours, theirs in zip(rows, recorded, strict=True):
        for key, value in theirs.items():
            if not key.startswith("time/") and not key.endswith(OF_THE_LANES):
                assert ours[key] == (None if value is None else pytest.approx(value, 1e-3, 1e-5)), (
                    key
                )


def test_a_secret_that_a_release_has_stored_is_dropped(tmp_path):
    workdir = Workdir(shutil.copytree(RELEASE.with_name("0.2.0") / "workdir", tmp_path / "run"))
    tree = yaml.safe_load(workdir.config_file.read_text())
    tree["env"] |= {"data": None, "id": "a/b", "args": '{"name": "main", "token": "madeUpValue1"}'}
    workdir.config_file.write_text(yaml.safe_dump(tree))
    assert workdir.config().env.args == {"name": "main"}
    assert "madeUpValue1" not in report(workdir.path, tmp_path / "a.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["game", "text"])
def test_a_new_run_has_the_released_metrics(tmp_path, name):
    config = load_config("minesweeper_tiny", SIZES | RUNS[name])
    assert_same_metrics(train(config, tmp_path, progress=False), name)


def test_a_secret_in_a_list_is_dropped_too():
    assert secrets.removed({"password": ["madeUpValue1"], "words": ["a"]}) == {
        "password": [],
        "words": ["a"],
    }


def test_every_released_name_parameter_and_key_is_there():
    now, released = public(), json.loads((RELEASE / "public.json").read_text())
    assert set(released.pop("keys")) - set(now["keys"]) == set(stored.REMOVED_KEYS)
    for name, parameters in released.items():
        assert now[name][: len(parameters)] == parameters, name


@pytest.mark.parametrize("command", FLAGS)
def test_each_commands_own_help_describes_its_released_flags(command, capsys):
    assert main([*command.split(), "--help"]) == 0
    described = re.findall(r"--(?:\[no\])?(\w+): \S", text := capsys.readouterr().out)
    assert set(FLAGS[command].split()) <= set(described)
    assert text.startswith(f"lamer {command.split()[0]}: ") and "lamer_jax" not in text
