"""Reading, writing and checking configs, and the settings of the presets."""

import random
import re

import pydantic
import pytest
from absl.flags import FlagValues

from lamer_jax import Config, LamerError, load_config
from lamer_jax.config import keys
from lamer_jax.config.files import presets, to_yaml
from lamer_jax.config.flags import parse_with_config
from lamer_jax.config.notes import obstacles
from lamer_jax.config.overrides import environments, flatten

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
        ("trial: {memory: all}", "should be both, trajectories"),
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
        return dict(config.env.args)

    assert arguments({"env.args.x": text}) == {"x": text, "y": 1}
    given = parse_with_config([f"--config.env.args.x={text}"], FlagValues())
    assert arguments(given) == {"x": flag, "y": 1}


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


PAPER = {"model.name": "Qwen/Qwen3-4B", "trial.attempts": 3, "trial.memory": "both"}
PAPER |= {"credit.gamma_step": 0.95, "credit.gamma_traj": 0.6, "credit.invalid_penalty": 0.5}
PAPER |= {"credit.estimator": "gigpo", "credit.step_weight": 1, "credit.divide_by_std": False}
PAPER |= {"loss.clip_low": 0.2, "loss.clip_high": 0.2, "loss.dual_clip": 3, "loss.kl_weight": 0}
PAPER |= {"loss.entropy_bonus": 0.001, "optim.learning_rate": 1e-6, "optim.weight_decay": 0.01}
PAPER |= {"optim.max_grad_norm": 1, "optim.decay_steps": None, "env.reward": "sparse"}
PAPER |= {"reply.max_tokens": 1024, "reply.reflection_tokens": 1024, "reply.mask": "none"}
PAPER |= {"sampling.temperature": 1, "sampling.top_k": None, "sampling.top_p": 1}
PAPER |= {"eval.tasks": 128, "eval.temperature": 0.7, "eval.top_k": 20, "eval.top_p": 0.8}
PAPER |= {"train.trials_per_task": 8, "prompt.reflect_window": None, "reply.reasoning": True}
BY_GAME = ("trial.turns", "prompt.max_tokens", "train.tasks", "train.steps")
BY_GAME += ("prompt.history_window", "prompt.memory_window")


@pytest.mark.parametrize(
    ("game", "values", "more"),
    [
        ("sokoban", (7, 2048, 16, 300, 2, 2), {"env.boxes": 2, "env.moves_per_turn": 3}),
        ("minesweeper", (7, 2048, 16, 300, 2, 2), {"env.size": 6, "env.mines": 3}),
        ("webshop", (12, 8192, 8, 150, 5, 3), {"env.goals": "synthetic", "env.nouns": "spacy"}),
        ("alfworld", (10, 4096, 8, 150, 10, 10), {"prompt.summary_tokens": 768}),
    ],
)
def test_the_papers_presets_have_the_papers_settings(game, values, more):
    expected = PAPER | dict(zip(BY_GAME, values, strict=True)) | more
    settings = flatten(load_config(f"{game}_qwen3_4b"))
    assert {key: settings[key] for key in expected} == expected


@pytest.mark.parametrize(
    "setting", [("optim.learning_rate", 0), ("sampling.top_k", 1), ("train.trials_per_task", 1)]
)
def test_a_setting_that_prevents_learning_is_named(setting):
    assert not list(obstacles(load_config("minesweeper_tiny")))
    (note,) = obstacles(load_config("minesweeper_tiny", dict([setting])))
    assert note.startswith("{} is {}".format(*setting))


def test_the_list_of_keys_has_every_description_whole_and_short_table_cells():
    page = keys.markdown()
    cells = dict(re.findall(r"^\| `([\w.]+)` \| `[^`]+` \| (?:† )?(.*) \|$", page, re.MULTILINE))
    notes = dict(re.findall(r"^\*\*`([\w.]+)`\.\*\* ((?:.+\n)+)", page, re.MULTILINE))
    for key, field in keys.KEYS.items():
        assert " ".join([cells[key], *notes.get(key, "").split()]) == field.description
        assert len(cells[key]) <= 90, f"Start the description of {key} with a shorter sentence."
