import json
import os
import random
import shlex
import subprocess
import sys

import pydantic
import pytest
from absl.flags import FlagValues

from lamer_jax import Config, LamerError, load_config
from lamer_jax.cli.main import main
from lamer_jax.config.files import flatten, presets, to_yaml
from lamer_jax.config.flags import parse_with_config

CLEAN = "extends: minesweeper_tiny\nseed: 10\noptim:\n  learning_rate: 0.000001\n"


def load_text(folder, text, encoding="utf-8"):
    (folder / "mine.yaml").write_bytes(text.encode(encoding))
    return load_config(folder / "mine.yaml")


@pytest.mark.parametrize("name", presets())
def test_a_resolved_config_reads_back(tmp_path, name):
    config = load_config(name)
    assert load_text(tmp_path, to_yaml(config)) == config
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        config.train.steps = 1


def test_any_value_survives_the_round_trip(tmp_path):
    rng = random.Random(0)
    for name in ["1e-6", "010", "no", "a: b", "# é", " x ", "[1]", "'", "*a", "$(x)"]:
        rate, seed = rng.random() * 10 ** rng.randint(-12, 3), rng.randrange(2**32)
        overrides = {"model.name": name, "optim.learning_rate": rate, "seed": seed}
        config = load_text(tmp_path, to_yaml(load_config("minesweeper_tiny", overrides)))
        assert (config.model.name, config.optim.learning_rate, config.seed) == (name, rate, seed)


def test_the_papers_settings():
    config = load_config("minesweeper_qwen3_4b")
    assert config == Config(cluster={"auto_detect": True}, unset=config.unset)
    paper = {"model.name": "Qwen/Qwen3-4B", "env.size": 6, "env.mines": 3, "env.reward": "sparse"}
    paper |= {"trial.attempts": 3, "trial.turns": 7, "trial.memory": "both", "reply.mask": "none"}
    paper |= {"train.steps": 300, "train.tasks": 16, "train.trials_per_task": 8, "eval.tasks": 128}
    paper |= {"credit.gamma_step": 0.95, "credit.gamma_traj": 0.6, "optim.learning_rate": 1e-6}
    paper |= {"eval.temperature": 0.7, "eval.top_p": 0.8, "eval.top_k": 20}
    paper |= {"prompt.max_tokens": 2048, "reply.max_tokens": 1024, "prompt.history_window": 2}
    assert paper.items() <= flatten(config).items()


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN, "utf-16"),
        (CLEAN.replace("\n", "\r\n"), "utf-8"),
        (CLEAN.replace("0.000001", "1e-6"), "utf-8"),
        (CLEAN.replace("0.000001", "'1E-6'  # small"), "utf-8"),
        (CLEAN.replace("10", "010"), "utf-8"),
        (CLEAN.replace("optim:\n  ", "optim."), "utf-8"),
        ("# My run\n\n---\n" + CLEAN.replace("\n", "  \n\n") + "train:\n", "utf-8"),
    ],
)
def test_a_file_as_people_save_it(tmp_path, text, encoding):
    expected = load_config("minesweeper_tiny", {"seed": 10, "optim.learning_rate": 1e-6})
    assert load_text(tmp_path, text, encoding) == expected
    assert (expected.seed, expected.optim.learning_rate, expected.env.size) == (10, 1e-6, 5)


def test_a_model_folder_does_not_depend_on_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    monkeypatch.chdir(tmp_path)
    config = load_config("minesweeper_smol", {"model.name": "mine/"})
    assert config.model.name == str(tmp_path / "mine")


def test_a_file_extends_its_neighbour_and_overrides_win(tmp_path):
    (tmp_path / "base.yaml").write_text(CLEAN)
    (tmp_path / "child.yaml").write_text("extends: base.yaml\neval: {top_k: 5, tasks: 7}\n")
    config = load_config(tmp_path / "child.yaml", {"eval.top_k": None})
    assert (config.seed, config.env.size, config.eval.tasks, config.eval.top_k) == (10, 5, 7, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim:\n  learning_rat: 1", r"line 2\)\. Did you mean optim.learning_rate\?"),
        ("learning_rate: 1", "Did you mean optim.learning_rate"),
        ("optimm: {weight_decay: 1}", "Did you mean optim"),
        ("seed: 1\nseed: 2", "seed is given twice .*line 2"),
        ("train: {steps: 1}\ntrain.steps: 2", "train.steps is given twice"),
        ("train: {steps: 1}\ntrain: {tasks: 2}", "train is given twice"),
        ("train: 5", "is a section"),
        ("seed: [1, 2]", "takes a single value"),
        ("seed: true", "seed is 'true' .* valid integer"),
        ("seed: 1.5", "valid integer"),
        ("seed:", "seed is empty"),
        ("credit: {gamma_traj: 1.5}", "less than or equal to 1"),
        ("optim: {learning_rate: nan}", "finite"),
        ("optim:\n  learning_rate: 0,5", "valid number"),
        ("trial: {memory: all}", "'both', 'trajectories'"),
        ("train: {minibatch_trials: 5}", "must divide .* 1, 2, 4"),
        ("model: {scratch: {heads: 5}}", "multiple of 2 x heads"),
        ("extends: minesweeper_tin", "Did you mean minesweeper_tiny"),
        ("extends: mine.yaml", "extends itself"),
        ("train:\n\tsteps: 1", "line 2, is not valid YAML"),
        ("seed: !!python/object/apply:os.getpid []", "takes a single value"),
        ("\0\1", "Save it as YAML"),
        ("", "holds no settings"),
        pytest.param("#" * 2**20 + "\n", "over 1 MiB", id="huge"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    with pytest.raises(LamerError, match=message):
        load_text(tmp_path, text)


TINY = "train --config=minesweeper_tiny"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Unknown command"),
        ("train", "Give --config"),
        ("eval", "Give --workdir"),
        ("eval --workdir=nowhere", "not a run's workdir"),
        (f"{TINY} --config.train.step=1", "Did you mean train.steps"),
        (f"{TINY} --config.seed=1 --config.seed 2", "given twice"),
        (f"{TINY} --config.seed", "Missing value"),
        (f"{TINY} --config.train.steps=-1", "greater than or equal to 0"),
        (f"{TINY} '--config.seed 1'", "cannot contain a space"),
        (f"{TINY} --seed=1", "Unknown flag --seed"),
        ("eval --config=minesweeper_tiny --config.sampling.top_k=1", "Use eval.top_k"),
        (f"{TINY} --processes=2", "Give all of --coordinator"),
        (f"{TINY} --config.model.lora.rank=4", "needs a pretrained model"),
        (f"{TINY} --config.model.lora.alpha=4", "no effect without a rank"),
        (f"{TINY} --config.mesh.tensor=3", "must be 1, the number of devices"),
        (f"{TINY} --workdir=https://a/b", "reads as a URL"),
        ("play", "Give --workdir"),
        ("play --config=minesweeper_tiny --task=0", "Choose from 1 to 2048"),
        ("play --config=minesweeper_tiny --step=1", "Give its --workdir"),
        ("play --config=minesweeper_tiny --gif=a.png", "Name a .gif file"),
        ("presets sokoban_tini", "Did you mean sokoban_tiny"),
        (f"{TINY} --config.prompt.wording.act={{n}}", "has no number"),
        (f"{TINY} --config.credit.advantage_function=nowhere:f", "Cannot import nowhere:f"),
        ("export --workdir=a", "and --out"),
        ("export --workdir=a --out=b", "not a run's workdir"),
        ("plan --config=minesweeper_tiny", "Give --topology"),
        ("plan --config=minesweeper_tiny --topology=v5e-16", "Write it like h100:8, v5e:4x4"),
        ("plan --config=minesweeper_tiny --topology=gpu:0x80GB", "not a topology"),
        (f"{TINY} extra", "Unexpected argument"),
        (f"{TINY} --config.env.mines=24", "cannot have 24 mines"),
        (f"{TINY} --config.env.size=2 --config.env.mines=1", "too few layouts"),
        (f"{TINY} --config.prompt.max_tokens=20", "prompt.max_tokens is 20"),
        (f"{TINY} --config.train.tasks=1000000", "the limit is"),
    ],
)
def test_a_bad_command_gets_one_line_and_leaves_nothing(
    tmp_path, monkeypatch, capsys, command, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    assert main(shlex.split(command)) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line
    assert not list(tmp_path.iterdir())


def test_presets_are_listed_and_printed_without_jax(tmp_path, capsys):
    code = "from lamer_jax.cli.main import main; main(['-h']); main(['presets']); import sys; "
    code += "assert not {'jax', 'matplotlib'} & set(sys.modules)"
    listed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert all(f"\n{name} " in listed for name in presets())
    for flags in ([], ["--resolved"]):
        assert main(["presets", "sokoban_tiny", *flags]) == 0
        assert load_text(tmp_path, capsys.readouterr().out) == load_config("sokoban_tiny")


@pytest.mark.parametrize(
    ("text", "flag"),
    [
        ("a # b", "a # b"),
        ("A: b", "A: b"),
        ("", ""),
        ("1e-6", 1e-6),
        ("'007'", "007"),
        ("[1]", [1]),
    ],
)
def test_one_argument_of_an_environment_is_typed_only_as_a_flag(text, flag):
    def arguments(overrides):
        config = load_config(None, {"env.entry": "m:C", "env.args": {"y": 1}} | overrides)
        return json.loads(config.env.args)

    assert arguments({"env.args.x": text}) == {"x": text, "y": 1}
    given = parse_with_config([f"--config.env.args.x={text}"], FlagValues())
    assert arguments(given) == {"x": flag, "y": 1}
