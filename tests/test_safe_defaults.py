"""Under default settings no work is lost, no secret is stored, and no code runs unasked."""

import csv
import gc
import importlib
import json
import linecache
import os
import shutil
import subprocess
import sys
from pathlib import Path

import fakes
import numpy as np
import pytest
import safetensors.numpy
from small_model import HEAD, WIDTH, english_config

import lamer_jax
from lamer_jax import LamerError, Run, load_config
from lamer_jax.cli.main import main
from lamer_jax.config import trust
from lamer_jax.config.files import environments, to_yaml
from lamer_jax.experiment.programs import Experiment
from lamer_jax.model.weights import named_leaves
from lamer_jax.storage.workdir import Workdir
from lamer_jax.tasks.plugins import function_digests


@pytest.fixture
def faked(monkeypatch, tmp_path):
    fakes.install(monkeypatch)
    monkeypatch.chdir(tmp_path)


def saved(workdir):
    return sorted(int(path.name) for path in Path(workdir, "checkpoints").iterdir())


def test_a_run_that_is_dropped_keeps_its_updates_and_its_folder(faked, monkeypatch):
    monkeypatch.setattr(lamer_jax.api, "_RUNS", "runs")
    run = Run(fakes.config(), progress=False)
    run.update(run.rollout())
    workdir = run.workdir
    del run
    gc.collect()
    assert saved(workdir) == [1] and Path(workdir).parent == Path("runs").absolute()
    Run(fakes.config(), progress=False).close()
    assert len(os.listdir("runs")) == 1


def test_a_run_keeps_its_updates_when_python_exits(tmp_path):
    script = """
import fakes, lamer_jax, pytest
fakes.install(pytest.MonkeyPatch())
run = lamer_jax.Run(fakes.config({"eval.every": None}), "run")
run.update(run.rollout())
raise KeyError("the script's own fault")
"""
    path = os.pathsep.join(str(Path(__file__).parents[n]) for n in (0, 1))
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": path}, "capture_output": True}
    done = subprocess.run([sys.executable, "-c", script], **options)
    assert done.stderr.count(b"Traceback") == 1 and saved(tmp_path / "run") == [1], done.stderr


def test_the_last_sound_checkpoint_outlasts_weights_that_diverge(faked):
    config = fakes.config({"checkpoint.every": 1, "checkpoint.keep": 1, "eval.every": None})
    with Run(config, "run", progress=False) as run:
        for _ in range(4):
            run.update(run.rollout())
        with pytest.raises(LamerError, match="has diverged"):
            for _ in range(3):  # The weights of step 4 give no finite gradient.
                run.update(trials := run.rollout(), np.where(trials.live, np.nan, 0))
    assert 3 in saved("run")
    lamer_jax.train(config, "sound", progress=False)
    assert saved("sound") == [12]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_files_whose_owner_has_no_name_resume(faked):
    lamer_jax.train(fakes.config({"train.steps": 1}), "run", progress=False)
    for path in Path("run").rglob("*"):
        os.chown(path, 54321, 54321)
    assert lamer_jax.train(fakes.config({"train.steps": 2}), "run", False)[-1]["step"] == 2


def test_a_report_replaces_only_a_report(faked):
    lamer_jax.train(fakes.config({"train.steps": 0}), "run", progress=False)
    assert lamer_jax.report("run", "a.html") == lamer_jax.report("run", "a.html")
    Path("b.html").write_text("mine")
    with pytest.raises(LamerError, match="is no report"):
        lamer_jax.report("run", "b.html")


def test_a_study_in_parts_keeps_every_row_and_tunes_on_validation(faked):
    Path("mine.yaml").write_text("config: minesweeper_tiny\ntunes: true\narms: [{name: '=a'}]\n")
    small = fakes.SETTINGS | {"train.steps": 1}
    for method, seeds in (("lamer", [0, 1]), ("gigpo", [1]), ("gigpo", [2])):
        lamer_jax.study("mine.yaml", methods=[method], seeds=seeds, overrides=small, out="out")
    rows = list(csv.DictReader(Path("out/mine.csv").read_text().splitlines()))
    assert [row["agent"] + row["seed"] for row in rows] == ["lamer0", "lamer1", "gigpo1", "gigpo2"]
    assert {(row["condition"], row["eval.split"]) for row in rows} == {("'=a", "validation")}
    assert "lamer:" in Path("out/tuned.yaml").read_text()

    before, other = Path("out/mine.csv").read_text(), small | {"trial.turns": 3}
    lamer_jax.study("mine.yaml", methods=["grpo"], seeds=[0], overrides=other, out="out")
    assert Path("out/earlier-1/mine.csv").read_text() == before
    assert "lamer" not in Path("out/mine.csv").read_text()
    Path("mine.yaml").write_text("config: minesweeper_tiny\ntunes: true\nset: {eval.split: all}\n")
    with pytest.raises(LamerError, match="choose settings on the split all"):
        lamer_jax.study("mine.yaml", out="out")


@pytest.mark.parametrize(
    "settings",
    [
        {"env.args.token": "madeUpValue1"},
        {"env.args": {"judge": {"apiKey": "madeUpValue1"}}},
        {"env.args": {"storage_options": {"secret": "madeUpValue1"}}},
        {"env.args": {"headers": ["Bearer madeUpValue1"]}},
        {"env.args.url": "postgres://me:madeUpValue1@localhost/db"},
        {"eval.suites": [{"name": "other", "env.args": {"hf_token": "madeUpValue1"}}]},
    ],
)
def test_a_secret_is_refused_and_not_quoted(settings):
    with pytest.raises(LamerError, match="looks like a secret") as raised:
        load_config("text_tiny", {"env.entry": "a:B"} | settings)
    assert "madeUp" not in str(raised.value)


def test_a_games_words_are_no_secrets():
    arguments = {"token": "X", "eos_token": "<|im_end|>", "max_tokens": 5, "key": "answers"}
    assert load_config("text_tiny", {"env.entry": "a:B", "env.args": arguments})


def stored(folder, text):
    folder.mkdir(exist_ok=True)
    (folder / "format.json").write_text('{"version": 1}')
    (folder / "config.yaml").write_text(f"extends: text_tiny\n{text}\n")
    return folder


def test_a_workdirs_code_runs_only_if_it_is_named_trusted_or_the_users_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("marking.py").write_text("open('mark', 'w').close()\n")
    theirs = stored(tmp_path / "theirs", "env.entry: marking:Game")
    calls = [
        lambda: lamer_jax.evaluate(None, theirs),
        lambda: lamer_jax.export(theirs, "model"),
        lambda: lamer_jax.compare(theirs, theirs),
        lambda: lamer_jax.Agent.load(theirs),
        lambda: Run.load(theirs),
        lambda: Run(theirs / "config.yaml", theirs),
        lambda: lamer_jax.study(config=theirs / "config.yaml", seeds=[0]),
    ]
    for call in calls:
        with pytest.raises(LamerError, match="--trust-remote-code"):
            call()
    assert main(["play", f"--workdir={theirs}"]) == 2 and not Path("mark").exists()
    assert main(["eval", f"--workdir={theirs}", "--trust-remote-code"]) == 2
    assert Path("mark").exists()

    for hidden in (
        "env: {entry: 'envs_jax.host:Dataset', args: {grader: 'marking:grade'}}",
        "{extends: minesweeper_tiny, train.steps: 0, loss.function: 'marking:loss'}",
    ):
        other = stored(tmp_path / "other", hidden)
        if "extends" in hidden:
            (other / "config.yaml").write_text(hidden)
        with pytest.raises(LamerError, match="--trust-remote-code"):
            lamer_jax.compare(other, other)

    own = Workdir(theirs).config_here({"env.entry": "marking:Game"})
    trust.remember([own])
    assert Workdir(shutil.copytree(theirs, "moved")).config_here() == own
    with pytest.raises(LamerError, match="with these arguments"):
        Workdir(stored(theirs, "env: {entry: 'marking:Game', args: {a: 1}}")).config_here()
    shutil.copy("marking.py", "moved")
    monkeypatch.chdir("moved")
    with pytest.raises(LamerError, match="inside that workdir"):
        Workdir(".").config_here(trust_remote_code=True)


def test_a_key_without_an_effect_is_refused_where_the_user_has_set_it(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text("extends: minesweeper_tiny\ncredit: {gae_lambda: 0.9}\n")
    with pytest.raises(LamerError, match=r"line 2: credit\.gae_lambda has no effect"):
        load_config(file)
    with pytest.raises(LamerError, match=r"credit\.gae_lambda has no effect"):
        load_config("minesweeper_tiny", {"credit.gae_lambda": 0.9})
    ppo = load_config(file, {"method": "ppo"})  # It inherits the preset's keys for reflections.
    file.write_text(to_yaml(ppo))
    assert load_config(file) == ppo
    file.write_text("extends: minesweeper_tiny\ntrain.mix: [{name: a, prompt.menu_tokens: 9}]\n")
    with pytest.raises(LamerError, match=r"train\.mix\.a\.prompt\.menu_tokens has no effect"):
        load_config(file)


def test_each_environment_has_its_own_games_defaults():
    data = {"env.grader": "a:b", "env.data": "a.jsonl"}
    mines = {"name": "mines", "env.name": "minesweeper"}

    def found(settings):
        configs = environments(load_config(None, settings)).values()
        return [(each.credit.invalid_penalty, each.trial.turns) for each in configs]

    assert found(data | {"eval.suites": [mines]}) == [(0.05, 1), (0.05, 7)]
    assert found({"eval.suites": [{"name": "rows"} | data]}) == [(0.5, 7), (0.5, 1)]
    assert found({"train.mix": [{"name": "rows"} | data, mines]}) == [(0.05, 1), (0.5, 7)]
    assert found(data | {"eval.suites": [mines], "trial.turns": 2}) == [(0.05, 2)] * 2


GRADERS = """
import functools, os
def near(row, reply, tolerance): return abs(int(reply) - row["answer"]) <= tolerance
def make(tolerance):
    calls = 0
    def inner(row, reply):
        nonlocal calls
        calls += 1
        return near(row, reply, tolerance)
    return inner
class Near:
    def __init__(self, tolerance): self.tolerance, self.calls = tolerance, 0
    def __call__(self, row, reply):
        self.calls += 1
        return near(row, reply, self.tolerance)
LIMIT = int(os.environ["LIMIT"])
bound, closed, made = functools.partial(near, tolerance=LIMIT), make(LIMIT), Near(LIMIT)
def helped(row, reply): return near(row, reply, LIMIT)
def importing(row, reply):
    from late_helper import tolerance
    return near(row, reply, tolerance())
"""


@pytest.mark.parametrize("name", ["bound", "closed", "made", "helped", "importing"])
def test_a_digest_follows_a_graders_values_and_not_its_counters(tmp_path, monkeypatch, name):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "some_graders.py").write_text(GRADERS)
    digests = []
    for limit in ("0", "0", "9"):
        monkeypatch.setenv("LIMIT", limit)
        (tmp_path / "late_helper.py").write_text(f"def tolerance(): return {limit}\n")
        for module in ("some_graders", "late_helper"):
            sys.modules.pop(module, None)
        importlib.invalidate_caches()
        linecache.clearcache()
        for _ in digests:
            getattr(importlib.import_module("some_graders"), name)({"answer": 1}, "1")
        digests.append(function_digests({"env.grader": f"some_graders:{name}"}))
    assert digests[0] == digests[1] != digests[2]


def write_adapter(folder, base, size, alpha=2):
    rng, module = np.random.default_rng(0), "base_model.model.model.layers.0.self_attn.v_proj"
    a, b = rng.normal(size=(2, WIDTH)), size * rng.normal(size=(2 * HEAD, 2))
    tensors = {f"{module}.lora_{x}.weight": w.astype(np.float32) for x, w in (("A", a), ("B", b))}
    about = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 2, "lora_alpha": alpha}
    (folder / "adapter_config.json").write_text(json.dumps(about))
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    return b @ a


@pytest.mark.parametrize(("size", "alpha"), [(0, 2), (1, 0)])
def test_an_adapter_that_changes_nothing_is_refused(small_folder, tmp_path, size, alpha):
    write_adapter(tmp_path, small_folder, size, alpha)
    with pytest.raises(LamerError, match="changes nothing"):
        Experiment(english_config(tmp_path)).initial_model()


@pytest.mark.parametrize("rank", [0, 2])
def test_bfloat16_does_not_round_a_small_adapter_away(small_folder, tmp_path, rank):
    """The input is one for which the base model's matrix gives exactly 0."""
    base = shutil.copytree(small_folder, tmp_path / "base")
    weights = safetensors.numpy.load_file(base / "model.safetensors")
    weights["model.layers.0.self_attn.v_proj.weight"][:] = 1
    safetensors.numpy.save_file(weights, base / "model.safetensors")
    change = write_adapter(tmp_path, base, 1e-4)
    config = english_config(tmp_path, {"model.dtype": "bfloat16", "model.lora.rank": rank})
    model, x = Experiment(config).initial_model(), np.resize([1, -1], (1, WIDTH))
    for each in (model, model.for_sampling()):
        found = each.layers[0].self_attn.v_proj(x.astype("bfloat16")).astype("float32")
        np.testing.assert_allclose(found, x @ change.T, rtol=0.03)
    assert not any("adapter" in name for name in named_leaves(model.trained()))
