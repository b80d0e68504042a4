"""Studies: which runs they need, what they write, and that they resume."""

import csv
import itertools
import json
import re
import shlex
import statistics
from xml.etree import ElementTree

import jax
import pytest

import lamer_jax
from lamer_jax import LamerError
from lamer_jax.cli.main import main
from lamer_jax.config.files import load_by_method
from lamer_jax.studies import tables
from lamer_jax.studies.arms import Arm
from lamer_jax.studies.design import BUILT_IN, read_design
from lamer_jax.studies.figures import figures, point
from lamer_jax.studies.jobs import Training
from lamer_jax.studies.request import requested
from lamer_jax.studies.runner import planned, shard_of
from tests.helpers import fakes
from tests.helpers.commands import untimed
from tests.helpers.paths import ROOT

ARMS = ROOT / "tests" / "released" / "study_arms.json"


def cells(study, preset="minesweeper_tiny", tuned=None, vary=None, seeds=(0,), **overrides):
    request = requested(study, preset, vary, None, seeds, overrides, "out", None, (0, 1))
    return planned(request._replace(tuned={} if study == "tune" else tuned or {}))[1]


def test_studies_share_a_run_exactly_when_its_settings_are_the_same():
    tuned = {"lamer": {"loss.entropy_bonus": "0.05"}, "gigpo": {"optim.learning_rate": "3e-4"}}
    names = {*BUILT_IN} - {"warm_start", "exploration", "generalisation", "reflections"}
    sources = [cell.source for name in names for cell in cells(name, tuned=tuned)]
    runs = {
        run for source in sources if (run := source if isinstance(source, Training) else source.run)
    }
    assert len(runs) == len({run.folder for run in runs}) == len({run.config for run in runs})
    # main, and what gamma, memory and credit add
    assert len([run for run in runs if run.config.eval.split == "test"]) == 9 + 3 + 3 + 1
    by_agent = {cell.arm.agent: cell.source.config for cell in cells("main", tuned=tuned)}
    rates = [by_agent[name].optim.learning_rate for name in ("lamer", "gigpo", "grpo")]
    assert rates == [1e-3, 3e-4, 1e-3] and by_agent["lamer"].loss.entropy_bonus == 0.05


def test_the_warm_start_is_tested_as_it_was_trained_and_is_no_part_of_the_untrained_model():
    alone, trained, blank, swapped, *_ = (
        c.source for c in cells("warm_start", "minesweeper_reflect")
    )
    assert (alone.config.last_step, alone.config.warm_steps) == (0, trained.config.warm_steps)
    assert alone.folder != trained.folder and blank.run == swapped.run == trained
    untrained, warm, *_ = cells("diversity", "minesweeper_reflect", **{"train.steps": 0})
    assert not untrained.source.config.warm_steps and warm.source.run.config.warm_steps
    with pytest.raises(LamerError, match="steps set"):
        cells("warm_start")


def test_tuning_gives_every_method_the_same_grid_and_never_sees_the_test_split():
    grids = {}
    for arm, _, run in cells("tune"):
        assert run.config.eval.split == "validation"
        point = run.config.optim.learning_rate, run.config.loss.entropy_bonus
        grids.setdefault(arm.agent, set()).add(point)
    assert len(grids) == 6 and all(grid == grids["lamer"] for grid in grids.values())
    assert len(grids["lamer"]) == 5 and not {*read_design("tune").seeds} & {
        *read_design("main").seeds
    }


@pytest.mark.parametrize("case", json.loads(ARMS.read_text()).items(), ids=lambda case: case[0])
def test_the_files_plan_the_runs_that_the_studies_in_code_did(case):
    """Recorded from commit 679d73e: each row's label, run and settings for the evaluation."""
    found = [
        [c.arm.agent, c.arm.condition, getattr(c.source, "run", c.source), c.arm.test]
        for c in cells(*case[0].split())
    ]
    assert [[a, c, run and run.folder, test] for a, c, run, test in found] == case[1]


def test_a_file_as_people_write_it_gives_the_grid(tmp_path):
    text = """# Mine
config: base.yaml

methods: [lamer, memory_rl]
seeds: 7
set: {train: {steps: 5}}
vary:
  optim: {learning_rate: [1e-4, {times: 2}]}
  loss.value_clip: [0.1]
"""
    (tmp_path / "base.yaml").write_text("extends: minesweeper_tiny")
    (file := tmp_path / "mine.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    found = [c.source.config for c in cells(file, None, {}, {"trial.turns": range(2, 4)}, None)]
    assert [(c.method, c.optim.learning_rate, c.trial.turns) for c in found] == list(
        itertools.product(("lamer", "memory_rl"), (1e-4, 2e-3), (2, 3))
    )
    assert {(c.seed, c.train.steps) for c in found} == {(7, 5)}
    with pytest.raises(LamerError, match=r"loss\.value_clip has no effect"):
        lamer_jax.study(file, out=tmp_path / "out")
    for bad, message in [
        ("seed: 1", "Did you mean seeds"),
        ("vary: {trial.turns: [1], trial.turns: [2]}", "twice"),
        ("set: {trial.turns: [1, 2]}", "move the key to vary"),
        ("arms: [{name: a, train: {trial.turns: [1, 2]}}]", "different names"),
        ("vary: {trial.memory: {times: 2}}", "Give a plain value"),
        ("methods: [dpo]", "methods.1"),
        (f"vary: {{trial.turns: {[*range(1, 40)]}, env.mines: {[*range(1, 40)]}}}", "over 1,024"),
    ]:
        file.write_text(bad)
        with pytest.raises(LamerError, match=message):
            cells(file)


@pytest.mark.parametrize("shards", [1, 2, 5, 40])
def test_shards_share_out_all_and_keep_a_run_with_its_evaluations(shards):
    needed = [cell.source for cell in cells("memory", seeds=[0, 1])]
    parts = [shard_of(needed, number, shards) for number in range(shards)]
    assert sorted(map(needed.index, itertools.chain(*parts))) == list(range(len(needed)))
    assert all(getattr(source, "run", source) in part for part in parts for source in part)


def result(agent, condition="", *passes):
    def row(share):
        bounds = {"eval/pass_low@2": share - 0.1, "eval/pass_high@2": share + 0.2}
        return {"step": 5, "eval/pass@1": 0.1, "eval/pass@2": share, "eval/diversity": 1.5} | bounds

    curves = {seed: [row(0) | {"step": 0}, row(share)] for seed, share in enumerate(passes)}
    return tables.Result(Arm(agent, condition, {"optim.learning_rate": condition}), curves)


RESULTS = [result("lamer", "a", 0.5, 0.7), result("lamer", "b", 0.65), result("gigpo", "a", 0.2)]


def test_a_table_worked_out_on_paper():
    assert tables.markdown(RESULTS[:2], ["diversity", "repeated_mistakes"]).splitlines()[2:] == [
        "| lamer, a | 2 | 10.0 ± 0.0 | 60.0 ± 14.1 | 1.50 ± 0.00 |  |",
        "| lamer, b | 1 | 10.0 | 65.0 [55.0, 85.0] | 1.50 |  |",
    ]
    rates = {agent: best["optim.learning_rate"] for agent, best in tables.best(RESULTS).items()}
    assert rates == {"lamer": "b", "gigpo": "a"}


@pytest.mark.parametrize("study", ["bars", "curves", "conditions", "columns"])
def test_each_kind_of_figure_shows_its_results(study):
    other = [result("lamer", "a", 0.1, 0.2), *RESULTS[:0:-1]]
    files = figures(study, "$x", RESULTS)
    assert files["png"][:4] == b"\x89PNG" and files["pdf"][:4] == b"%PDF"
    assert b"/Type3" not in files["pdf"] and b"<image" not in files["svg"]
    assert files["svg"] != figures(study, "$x", other)["svg"]


def test_an_arms_name_stays_text_in_the_svg():
    svg = figures("bars", "", [result("lamer", "$a$ <script>&\x1b", 0.5)])["svg"]
    assert "lamer, $a$ <script>&\\x1b" in ElementTree.fromstring(svg).itertext()


def test_a_band_is_the_range_of_the_seeds_or_the_interval_of_a_single_one():
    row = {"eval/pass@2": 0.25, "eval/pass_low@2": 0.0, "eval/pass_high@2": 0.4}
    assert point([row], "pass@2") == (0.25, 0.0, 0.4)
    assert point([row, row | {"eval/pass@2": 0.75}], "pass@2") == (0.5, 0.25, 0.75)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Name a study"),
        ("main", "Give --config"),
        ("main TINY --seeds=0,a", "not a list of seeds"),
        ("main TINY --seeds=", "--seeds is empty"),
        ("main TINY --config.seed=1", "Use --seeds"),
        ("main TINY --methods=lamer,dpo", "Unknown method 'dpo'"),
        ("main TINY --config.trial.memory=both", "has trial.memory none"),
        ("main TINY --tuned=nothing", "not a file"),
        ("gamma TINY --methods=gigpo", "arms only for lamer"),
        ("gamma TINY --config.credit.gamma_traj=0.5", "varies credit.gamma_traj"),
        ("tune TINY --methods=react", "nothing to tune"),
        ("harder --config=webshop_tiny", "can be made harder"),
        ("harder TINY --config.env.mines=22", "cannot have 24 mines"),
        ("TINY --vary=optim.lr=1,2", "Unknown config key optim.lr"),
        ("TINY --vary=optim.learning_rate", "Cannot read --vary"),
        ("TINY --vary=optim.learning_rate=1,fast", "'fast'"),
        ("TINY --vary=seed=1,2", "--seeds"),
        ("TINY --vary=trial.turns=1 --vary=trial.turns=2", "twice"),
        ("TINY --vary=trial.turns=1,2 --config.trial.turns=3", "varies trial.turns"),
        ("gamma TINY --vary=credit.gamma_traj=1", "sets credit.gamma_traj itself"),
        ("main TINY --shard=2/2", "Count from 0"),
        ("main TINY --shard=a", "like 0/4"),
    ],
)
def test_a_bad_study_is_refused_before_anything_runs(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    assert main(["study", *shlex.split(flags.replace("TINY", "--config=minesweeper_tiny"))]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())


def test_the_help_names_every_study(capsys):
    assert main(["study", "--help"]) == 0
    assert set(re.search(r"lamer study (\w\S+)", capsys.readouterr().out)[1].split("|")) == {
        *BUILT_IN
    }


def test_tuned_settings_as_people_save_them(tmp_path):
    text = "# Mine\r\n\r\ngigpo:\r\n  optim: {learning_rate: 1e-6}\r\n"
    (tmp_path / "tuned.yaml").write_bytes(text.encode("utf-8-sig"))
    assert load_by_method(str(tmp_path / "tuned.yaml")) == {
        "gigpo": {"optim.learning_rate": "1e-6"}
    }


@pytest.mark.slow
def test_a_study_resumes_and_its_table_is_its_runs_metrics(tmp_path, capsys, monkeypatch):
    """On fake programs. `test_tables.py` has a study on real ones."""
    fakes.install(monkeypatch)
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    small = {"train.tasks": 2, "eval.tasks": 32, "trial.turns": 2, "trial.attempts": 2}
    small |= {"env.size": 4, "env.mines": 1, "log.report": False}

    def study(name, *flags, steps=2, status=0):
        settings = [f"--config.{key}={v}" for key, v in (small | {"train.steps": steps}).items()]
        common = ["--config=minesweeper_tiny", f"--out={tmp_path}", *settings]
        assert main(["study", name, *common, *flags]) == status
        errors = capsys.readouterr().err
        return errors if status else int(re.search(r"of which (\d+) are left", errors)[1])

    both = "--methods=lamer,reflexion", "--seeds=3,4"
    assert study("main", "--methods=lamer", "--seeds=3", steps=1) == 1 + 3
    assert study("main", *both, "--list") == study("main", *both) == 4
    assert study("main", *both) == 0
    assert "has reached step 2" in study("main", *both, steps=1, status=2)
    assert "different experiment" in study("main", *both, "--config.eval.top_k=2", status=2)

    lines = list(csv.DictReader((tmp_path / "main.csv").read_text().splitlines()))
    assert [(line["agent"], line["step"]) for line in lines[1:4]] == [
        ("lamer", "2"),
        *[("reflexion", "0")] * 2,
    ]
    files = sorted(tmp_path.glob("runs/lamer/*/metrics.jsonl"))
    shares = [json.loads(file.read_text().splitlines()[-1])["eval/pass@2"] for file in files]
    assert [float(line["eval/pass@2"]) for line in lines[:2]] == shares
    cell = f"{100 * statistics.mean(shares):.1f} ± {100 * statistics.stdev(shares):.1f}"
    assert cell in (tmp_path / "main.md").read_text() and (tmp_path / "main.png").exists()

    assert study("attempts", "--methods=lamer", "--seeds=3") == 1 + 3
    more = next(csv.DictReader((tmp_path / "attempts.csv").read_text().splitlines()))
    assert float(more["eval/pass@4"]) >= float(more["eval/pass@2"]) == shares[0]
    assert study("attempts", "--methods=lamer", "--seeds=3", "--list", steps=3) == 2


def test_the_last_shard_writes_the_whole_table(tmp_path, monkeypatch):
    fakes.install(monkeypatch)
    monkeypatch.setattr("jax.clear_caches", lambda: None)

    def shard(number):
        options = {"vary": {"credit.gamma_traj": [0, 0.5]}, "seeds": [0, 1], "out": tmp_path}
        settings = fakes.SETTINGS | {"train.steps": 1}
        return lamer_jax.study(
            config="minesweeper_tiny", overrides=settings, shard=(number, 3), **options
        )

    assert shard(2) == shard(0) == [] and not list(tmp_path.glob("*.csv"))
    lines = shard(1)
    assert [(x["credit.gamma_traj"], x["seed"]) for x in lines] == [
        (0, 0),
        (0, 1),
        (0.5, 0),
        (0.5, 1),
    ]
    assert shard(0) == lines and (tmp_path / "sweep-credit.gamma_traj.md").exists()
    last = [row for row in lamer_jax.load_runs(tmp_path).to_pylist() if row["step"] == 1]
    assert sorted((r["credit.gamma_traj"], r["seed"], r["eval/pass@3"]) for r in last) == [
        (x["credit.gamma_traj"], x["seed"], x["eval/pass@3"]) for x in lines
    ]


@pytest.mark.slow
@pytest.mark.ci
def test_a_sweep_of_scalars_compiles_once_and_each_run_is_as_it_is_alone(tmp_path, monkeypatch):
    small = {"train.steps": 2, "train.tasks": 2, "eval.tasks": 16, "log.report": False}
    small |= {"env.reward": "shaped"}  # Without a reward, gamma_traj changes nothing.
    traced, counts = [], []

    def note(event, seconds, **about):
        traced.extend([about] * event.endswith("jaxpr_to_mlir_module_duration"))

    monkeypatch.setattr(f"{__name__}.count", lambda *_: counts.append(len(traced)), raising=False)
    jax.monitoring.register_event_duration_secs_listener(note)
    vary = {"optim.learning_rate": [1e-3, 3e-3], "credit.gamma_traj": [0.2, 0.9]}
    settings = small | {"train.callback": f"{__name__}:count"}
    try:
        lamer_jax.study(
            None, "minesweeper_tiny", vary=vary, seeds=[0, 1], overrides=settings, out=tmp_path
        )
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    later = {about["fun_name"] for about in traced[counts[1] :]}  # than the first run
    assert len(counts) == 16 and counts[1] > 0 and later <= {"jit(stage)", "jit(_threefry_seed)"}
    runs = sorted(tmp_path.glob("runs/*/seed-*"))
    assert len({untimed(run)[-1]["train/grad_norm"] for run in runs}) == 8
    lamer_jax.train(lamer_jax.load_config(runs[-1] / "config.yaml"), tmp_path / "alone", False)
    assert untimed(tmp_path / "alone") == untimed(runs[-1])


def test_arms_are_paired_only_on_the_same_tasks_and_attempts(tmp_path, monkeypatch):
    fakes.install(monkeypatch)
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    options = {"vary": {"env.mines": [3, 4], "trial.attempts": [3, 2]}, "seeds": [0]}
    settings = fakes.SETTINGS | {"train.steps": 0}
    lamer_jax.study(config="minesweeper_tiny", overrides=settings, out=tmp_path, **options)
    (file,) = tmp_path.glob("*.md")
    gaps = re.findall(r"mines (\d), attempts 3 − lamer, mines (\d), .*\] \|  \|", file.read_text())
    assert gaps == [("3", "3"), ("4", "4")] and file.read_text().count(" − ") == 2
