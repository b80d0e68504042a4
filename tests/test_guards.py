"""That a run notices changed code and data, damage and divergence."""

import importlib
import json
import shutil
import sys

import numpy as np
import pytest
from small_model import TEMPLATE, english_config
from text_envs import DOORS

from lamer_jax import LamerError, Run, export, load_config, report, train
from lamer_jax.cli.main import main
from lamer_jax.config import CheckpointConfig
from lamer_jax.config.notes import obstacles
from lamer_jax.experiment.environments import open_environment
from lamer_jax.experiment.mix import Mix
from lamer_jax.experiment.programs import Experiment
from lamer_jax.model import files
from lamer_jax.storage import base_model, checkpoints
from lamer_jax.storage.checksums import checksums
from lamer_jax.storage.workdir import Workdir
from lamer_jax.training import health

SOURCE = """
from envs_jax.host import Observation, TextEnv
from helpers import PRICE, WORDS as NAMES, judge
PRIZES, calls = {"door": 1}, 0
STEPS = 100

def pay(won):
    return 10 * won - PRICE

class Base(TextEnv):
    LIMITS = (1, 2)
    def __init__(self):
        self.traps = 3
    def tasks(self, split):
        return range(100) if split == "train" else range(100, 200)

class Mine(Base):
    def reset(self, task):  # begins
        global calls
        calls += 1
        return Observation("a", NAMES)
    def step(self, action):
        return Observation("b", reward=pay(judge(action)) * PRIZES["door"])
---
PRICE = 0.5
WORDS = ["1"]
def judge(action):
    return action == "1"
"""


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("traps = 3", "traps = 1", {"environment"}),
        ("(1, 2)", "(1, 2, 3)", {"environment"}),
        ("10 * won", "20 * won", {"environment"}),
        ('"door": 1', '"door": 2', {"environment"}),
        ('action == "1"', "True", {"environment"}),
        ("PRICE = 0.5", "PRICE = 1", {"environment"}),
        ('["1"]', '["1", "2"]', {"environment"}),
        ("range(100, 200)", "range(100, 105)", {"environment", "splits"}),
        ("# begins", "# starts\n", set()),
        ("STEPS = 100", "STEPS = 2000", set()),
    ],
)
def test_which_edits_of_an_environment_are_noticed(tmp_path, monkeypatch, old, new, changed):
    config = load_config("webshop_tiny", {"env.name": "custom", "env.entry": "mine:Mine"})

    def digested(source, folder):
        folder.mkdir()
        for name, text in zip(("mine", "helpers"), source.split("---"), strict=True):
            (folder / f"{name}.py").write_text(text)
            sys.modules.pop(name, None)
        monkeypatch.syspath_prepend(folder)
        importlib.invalidate_caches()
        return open_environment(config).digests()

    workdir = Workdir(tmp_path / "run")
    with workdir.claim(config, digested(SOURCE, tmp_path / "a")):
        pass
    sys.modules["mine"].Mine().reset(0)  # What a game counts as it plays is no edit.
    assert not workdir.changed(open_environment(config).digests())
    now = digested(SOURCE.replace(old, new), tmp_path / "b")
    assert workdir.changed(now) - {"env.entry values"} == changed
    if changed:
        with pytest.raises(
            LamerError, match=r"If it does the same, delete .* from .*digests\.json"
        ):
            workdir.check_content(config, now)
    else:
        workdir.check_content(config, now)


def test_a_moved_project_finds_its_levels_and_still_checks_them(tmp_path):
    (old := tmp_path / "old" / "data").mkdir(parents=True)
    (old / "my.xsb").write_text("#####\n#@$.#\n#####")
    config = load_config("sokoban_tiny", {"env.levels": old / "my.xsb"})
    with Workdir(tmp_path / "old/runs/a").claim(config, {"levels": "these"}):
        pass
    new = (tmp_path / "old").rename(tmp_path / "new")
    workdir, moved = (
        Workdir(new / "runs/a"),
        load_config("sokoban_tiny", {"env.levels": new / "data/my.xsb"}),
    )
    assert workdir.config() == load_config(new / "runs/a/config.yaml") == moved
    workdir.check_content(moved, {"levels": "these"})
    with pytest.raises(LamerError, match="holds other levels"):
        workdir.check_content(moved, {"levels": "others"})


def test_a_model_that_is_gone_is_not_mistaken_for_a_folder_of_its_name(small_folder, tmp_path):
    folder = shutil.copytree(small_folder, tmp_path / "disk" / "mine")
    config, workdir = english_config(folder), Workdir(tmp_path / "runs" / "mine")
    (folder / "model.safetensors").unlink()  # A run that has trained all weights can do without.
    with workdir.claim(config, Mix(config).digests()):
        shutil.rmtree(folder)
    (tmp_path / "mine").mkdir()
    assert workdir.config() == config


def test_a_run_stays_with_its_commit_on_the_hub(small_folder, tmp_path, monkeypatch):
    commits = {name: shutil.copytree(small_folder, tmp_path / name) for name in ("old", "new")}
    (commits["new"] / "chat_template.jinja").write_text(f"NEW {TEMPLATE}")
    main_branch = ["old"]

    def hub(name, revision, allow_patterns):
        return commits[revision]

    def one_file(name, file, revision):
        return commits[revision or main_branch[0]] / file

    monkeypatch.setattr(files.huggingface_hub, "hf_hub_download", one_file)
    monkeypatch.setattr(files.huggingface_hub, "snapshot_download", hub)
    config, workdir = english_config("someone/model"), Workdir(tmp_path / "run")
    first = Mix(config)
    with workdir.claim(config, first.digests()):
        workdir.keep_base_model(first.first.source.files.small())
    main_branch[0] = "new"
    assert workdir.changed(Mix(config).digests()) == {"revision", "tokenizer"}
    with base_model.kept(workdir, config.model) as kept:
        assert kept.weights() == [commits["old"] / "model.safetensors"]
        assert not workdir.changed(Mix(config, files=kept).digests())
    pinned = Mix(english_config("someone/model", {"model.revision": "old"}))
    assert pinned.digests() == workdir.digests() and workdir.digests()["revision"] == "old"
    workdir.check_content(pinned.config, pinned.digests())
    with pytest.raises(LamerError, match=r"model\.revision is old there, not new"):
        workdir.check_content(english_config("someone/model", {"model.revision": "new"}), {})
    with pytest.raises(LamerError, match="no effect on the folder"):
        Experiment(english_config(small_folder, {"model.revision": "old"}))


@pytest.mark.slow
def test_a_run_and_its_export_keep_the_template_of_training(small_folder, tmp_path, capsys):
    folder = shutil.copytree(small_folder, tmp_path / "model")
    settings = {"train.steps": 1, "eval.tasks": 2, "trial.attempts": 1, "trial.turns": 1}
    train(english_config(folder, settings), tmp_path / "run", progress=False)
    (folder / "chat_template.jinja").write_text(f"NEW {TEMPLATE}")
    with Run.load(tmp_path / "run", progress=False) as run:
        assert run.play().steps[0].prompt.startswith("<|im_start|>user")
    assert "chat template in" in capsys.readouterr().err
    shutil.rmtree(folder)
    export(tmp_path / "run", tmp_path / "out")
    assert not any(b"NEW" in path.read_bytes() for path in (tmp_path / "out").iterdir())
    assert (
        json.loads((tmp_path / "out/tokenizer_config.json").read_text())["chat_template"]
        == TEMPLATE
    )


@pytest.mark.slow
def test_a_study_puts_nothing_stale_into_its_table(tmp_path, capsys):
    (winners := tmp_path / "winners").write_text("1")
    settings = DOORS | {"env.args": json.dumps({"winners": str(winners)}), "eval.tasks": 64}
    del settings["trial.memory"]
    study = [
        "study",
        "main",
        "--config=minesweeper_tiny",
        "--methods=zero_shot",
        f"--out={tmp_path}",
    ]
    study += [f"--config.{key}={value}" for key, value in settings.items()]
    assert main([*study, "--seeds=0"]) == 0
    assert "| zero_shot − RandomPlayer | " in capsys.readouterr().out
    winners.write_text("5")
    assert main([*study, "--seeds=0,1"]) == 2
    assert "cannot stand in one table" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "runs")
    assert main([*study, "--seeds=0"]) == 0
    table = capsys.readouterr().out
    assert "| zero_shot | 1 | 100.0 [" in table and "| RandomPlayer | 1 | 100.0 [" in table


def test_a_checksum_worked_out_in_plain_python():
    def mix(x):
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        return x ^ x >> 16

    array = np.random.default_rng(0).normal(size=(3, 5)).astype(np.float32)
    words = enumerate(array.view(np.uint32).ravel().tolist(), 1)
    assert checksums({"a": array}) == {
        "a": sum(mix((w + mix(i)) % 2**32) for i, w in words) % 2**32
    }


def test_a_flipped_bit_is_refused_and_the_last_good_checkpoint_named(tmp_path, monkeypatch):
    experiment = Experiment(load_config("minesweeper_tiny"))
    like, state = (
        experiment.abstract_state(),
        experiment.start_state(experiment.initial_model()),
    )
    with checkpoints.Checkpoints(tmp_path, CheckpointConfig(keep=3)) as store:
        with monkeypatch.context() as patch:  # as the first release saved
            save = store._manager.save
            patch.setattr(store._manager, "save", lambda *a, custom_metadata, **k: save(*a, **k))
            store.save(1, state)
        store.save(2, state)
    stored = (path for path in (tmp_path / "2" / "model").rglob("*") if path.is_file())
    file = max(stored, key=lambda path: path.stat().st_size)
    good, refusals = file.read_bytes(), []
    with checkpoints.Checkpoints(tmp_path) as store:
        assert store.restore(2, like).optimizer.count == 0
        for at in np.linspace(0.1, 0.9, 4) * len(good):
            file.write_bytes(good[: int(at)] + bytes([good[int(at)] ^ 0x40]) + good[int(at) + 1 :])
            with pytest.raises(LamerError, match="last good checkpoint is that of step 1") as error:
                store.restore_model(2, like.model)
            refusals.append(str(error.value))
            with pytest.raises(LamerError, match="Cannot read"):
                store.read(2, like.model, list(checkpoints.named_leaves(like.model)))
    assert any("does not match its checksum" in refusal for refusal in refusals)


SHORT = {"train.steps": 4, "train.tasks": 2, "eval.tasks": 8, "trial.turns": 2}
SHORT |= {"checkpoint.every": 1, "checkpoint.keep": 1, "env.reward": "shaped"}


@pytest.mark.slow
def test_a_diverged_run_stops_fails_and_saves_nothing(tmp_path, capsys):
    flags = [f"--config.{k}={v}" for k, v in (SHORT | {"optim.learning_rate": 1e6}).items()]
    assert main(["train", "--config=minesweeper_tiny", f"--workdir={tmp_path}", *flags]) == 2
    errors = capsys.readouterr().err
    assert "has diverged at step 1" in errors and "Lower optim.learning_rate" in errors
    assert not list((tmp_path / "checkpoints").iterdir()) and "\r" not in errors


@pytest.mark.parametrize(
    ("figures", "cause"),
    [((0, 0), "no trial earns a reward"), ((1, 10), "won at once"), ((0, -3), "all score alike")],
)
def test_a_run_with_no_advantage_says_so_and_why(figures, cause):
    row = dict(zip(("train/pass@1", "train/reward"), figures, strict=True))
    row |= {"train/largest_weight": 1, "train/zero_advantage": 1.0}
    for preset, steps in (("webshop_smol", [4, 40]), ("minesweeper_tiny", [10, 100])):
        watch = health.Health(load_config(preset).last_step)
        said = {step: "".join(watch.check(row | {"step": step})) for step in range(1, 150)}
        assert [step for step in said if said[step]] == steps and cause in said[steps[0]]
    watch = health.Health(load_config("minesweeper_tiny").last_step, [row] * 9)
    assert not list(watch.check(row | {"step": 10, "train/zero_advantage": 0.9}))


@pytest.mark.parametrize(
    "setting", [("optim.learning_rate", 0), ("sampling.top_k", 1), ("train.trials_per_task", 1)]
)
def test_a_setting_that_prevents_learning_is_named(setting):
    assert not list(obstacles(load_config("minesweeper_tiny")))
    (note,) = obstacles(load_config("minesweeper_tiny", dict([setting])))
    assert note.startswith("{} is {}".format(*setting))


def test_the_reports_summary_says_what_was_left_out(tmp_path):
    workdir = Workdir(tmp_path / "run")
    with workdir.claim(load_config("minesweeper_tiny"), {}):
        row = {"step": 0, "eval/pass@1": 0.5, "eval/trials": 150, "eval/failed_trials": 106}
        workdir.log(row | {"eval/distinct_tasks": 3, "eval/trained_tasks": 2})
    summary = report(workdir.path, tmp_path / "a.html").read_text().partition('class="charts"')[0]
    for text in ("failed in 106 of 256 trials", "only 3 distinct", "trained on 2 of these 3"):
        assert text in summary
