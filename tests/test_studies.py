"""Studies: which runs they need, what they write, and that they resume."""

import csv
import json
import re
import shlex
import statistics

import fakes
import pytest

from lamer_jax import LamerError
from lamer_jax.cli.main import main
from lamer_jax.config.files import load_by_method
from lamer_jax.studies import tables
from lamer_jax.studies.catalogue import STUDIES, Arm
from lamer_jax.studies.figures import figure, point
from lamer_jax.studies.jobs import Training
from lamer_jax.studies.plan import Setup


def cells(study, preset="minesweeper_tiny", tuned=None, **overrides):
    setup = Setup(preset, overrides, tuned or {}, "out")
    return setup.cells(STUDIES[study].arms(setup.config(), STUDIES[study].methods), [0])


def test_studies_share_a_run_exactly_when_its_settings_are_the_same():
    tuned = {"lamer": {"loss.entropy_bonus": "0.05"}, "gigpo": {"optim.learning_rate": "3e-4"}}
    names = STUDIES.keys() - {"warm_start", "exploration"}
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
    setup = Setup("minesweeper_reflect", {}, {}, "out")
    alone, trained, blank, swapped, *_ = (
        cell.source for cell in setup.cells(STUDIES["warm_start"].arms(setup.config(), ()), [0])
    )
    assert (alone.config.last_step, alone.config.warm_steps) == (0, trained.config.warm_steps)
    assert alone.folder != trained.folder and blank.run == swapped.run == trained
    setup = Setup("minesweeper_reflect", {"train.steps": 0}, {}, "out")
    untrained, warm = setup.cells(STUDIES["diversity"].arms(setup.config(), ["lamer"]), [0])
    assert not untrained.source.config.warm_steps and warm.source.run.config.warm_steps
    with pytest.raises(LamerError, match="has no warm start"):
        cells("warm_start")


def test_tuning_gives_every_method_the_same_grid_and_never_sees_the_test_split():
    grids = {}
    for arm, _, run in cells("tune"):
        assert run.config.eval.split == "validation"
        point = run.config.optim.learning_rate, run.config.loss.entropy_bonus
        grids.setdefault(arm.agent, set()).add(point)
    assert len(grids) == 6 and all(grid == grids["lamer"] for grid in grids.values())
    assert len(grids["lamer"]) == 5 and not {*STUDIES["tune"].seeds} & {*STUDIES["main"].seeds}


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


@pytest.mark.parametrize("study", ["tune", "main", "harder", "diversity"])
def test_each_kind_of_figure_shows_its_results(study):
    other = [result("lamer", "a", 0.1, 0.2), *RESULTS[:0:-1]]
    assert figure(study, "$x", RESULTS)[:4] == b"\x89PNG"
    assert figure(study, "$x", RESULTS) != figure(study, "$x", other)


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
        ("gamma TINY --methods=gigpo", "varies lamer alone"),
        ("gamma TINY --config.credit.gamma_traj=0.5", "varies credit.gamma_traj"),
        ("tune TINY --methods=react", "nothing to tune"),
        ("harder --config=webshop_tiny", "can be made harder"),
        ("harder TINY --config.env.mines=22", "cannot have 24 mines"),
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
        *STUDIES
    }


def test_tuned_settings_as_people_save_them(tmp_path):
    text = "# Mine\r\n\r\ngigpo:\r\n  optim: {learning_rate: 1e-6}\r\n"
    (tmp_path / "tuned.yaml").write_bytes(text.encode("utf-8-sig"))
    assert load_by_method(str(tmp_path / "tuned.yaml")) == {
        "gigpo": {"optim.learning_rate": "1e-6"}
    }


def test_a_study_resumes_and_its_table_is_its_runs_metrics(tmp_path, capsys, monkeypatch):
    """On fake programs. `test_guards.py` has a study on real ones."""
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
