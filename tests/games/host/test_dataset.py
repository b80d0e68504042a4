"""A dataset and a grader as an environment, feedback, and an environment's own metrics."""

import json
import random
import statistics

import pyarrow.parquet as pq
import pytest

import lamer_jax
from envs_jax.host import Dataset, Reply, rows
from lamer_jax import LamerError, Run, load_config
from lamer_jax.algorithm.environments import open_environment
from lamer_jax.cli.main import main
from lamer_jax.config.files import read_config
from tests.helpers.questions import GRADER, write


def config(path, changes=None):
    settings = {"env.grader": GRADER, "env.data": path, "train.steps": 0, "eval.tasks": 16}
    settings |= {"train.tasks": 4, "rollout.lanes": 4, "model.scratch.layers": 1}
    return load_config("text_tiny", settings | {"log.report": False} | (changes or {}))


def test_a_file_as_people_save_it_has_the_same_tasks_and_is_read_once(tmp_path, monkeypatch):
    write(clean := tmp_path / "a.jsonl")
    saved = "\n" + clean.read_text().replace("\n", "\r\n\r\n").rstrip()
    (tmp_path / "b.jsonl").write_bytes(saved.encode("utf-8-sig"))
    a, b = (Dataset(GRADER, str(tmp_path / name)) for name in ("a.jsonl", "b.jsonl"))
    splits = [a.tasks(split) for split in ("train", "validation", "test")]
    assert sorted(sum(splits, [])) == [*range(64)] and all(splits)  # noqa: RUF017
    assert a.digest() == b.digest() and a.tasks("test") == b.tasks("test")
    monkeypatch.setattr(rows.row_files, "of_file", None)
    assert Dataset(GRADER, str(clean)).task_id(5) == "q5"


def test_the_note_counts_every_split(tmp_path):
    splits = ["train", "train", "train", "validation", "test", "test"]
    lines = [f"q{number},1,{split}" for number, split in enumerate(splits)]
    (path := tmp_path / "a.csv").write_text("\n".join(["question,answer,split", *lines]))
    notes = open_environment(config(str(path))).notes()
    assert notes == ["dataset: 3 train, 1 validation and 2 test tasks."]


@pytest.mark.parametrize("seed", range(5))
def test_a_row_keeps_its_split_when_others_come_and_go(tmp_path, seed):
    made = write(tmp_path / "a.jsonl", 300)
    some = random.Random(seed).sample(made, 150)
    (tmp_path / "b.jsonl").write_text("\n".join(map(json.dumps, some)))
    a, b = (Dataset(GRADER, str(tmp_path / name)) for name in ("a.jsonl", "b.jsonl"))
    for split in ("train", "validation", "test"):
        assert {*map(b.task_id, b.tasks(split))} <= {*map(a.task_id, a.tasks(split))}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{question: 1}", "line 66, is not JSON"),
        ("[1]", "line 66 is no row"),
        ('{"problem": "a"}', "line 66 has no text under 'question'.*env.question.*problem"),
        ('{"question": "a", "id": "q3"}', "line 66 has the id 'q3', as has .*line 4"),
        ('{"question": "a", "split": "dev"}', "line 66 has the split 'dev'"),
        ('{"question": "a", "split": "test"}', "line 1 has no split"),
        ('{"question": "a", "choices": "AB"}', "line 66: choices must be a list"),
    ],
)
def test_a_bad_row_is_named(tmp_path, line, message):
    write(path := tmp_path / "a.jsonl")
    path.write_text(f"{path.read_text()}\n{line}")
    with pytest.raises(LamerError, match=message):
        Run(config(path))


def test_a_grader_that_raises_is_named_with_its_row(tmp_path, capsys):
    write(path := tmp_path / "a.jsonl", broken=True)
    flags = [f"--config.env.grader={GRADER}", f"--config.env.data={path}"]
    assert main(["train", "--config=text_tiny", f"--workdir={tmp_path}/run", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "a.jsonl, line " in line and "(id q" in line and "KeyError: 'solution'" in line


@pytest.mark.parametrize(
    ("returned", "seen"),
    [
        (True, (1, True)),
        (0.5, (0.5, False)),
        ((2, False, None), (2, False)),
        ("yes", None),
        ((1, "no"), None),
        ((1, True, 3), None),
        ((1, True, "", {"a b": 1}), None),
    ],
)
def test_what_a_grader_may_return(tmp_path, monkeypatch, returned, seen):
    write(tmp_path / "a.jsonl")
    monkeypatch.setattr("tests.helpers.questions.grade", lambda row, reply: returned)
    (env := Dataset(GRADER, str(tmp_path / "a.jsonl"))).reset(2)
    if seen is None:
        with pytest.raises(RuntimeError, match=r"line 3 \(id q2\)"):
            env.step(Reply("A"))
    else:
        assert ((found := env.step(Reply("A"))).reward, found.won) == seen


def test_the_defaults_suit_wins_of_one():
    settings = {"env.grader": GRADER, "env.data": "a.jsonl"}
    for preset in (None, "minesweeper_qwen3_4b", "text_smol"):
        assert load_config(preset, settings).credit.invalid_penalty == 0.05
    assert load_config(None, settings | {"credit.invalid_penalty": 1}).credit.invalid_penalty == 1
    assert load_config(None, settings | {"eval.suites": [{"env.name": "sokoban"}]}).trial.turns == 1


@pytest.mark.parametrize("memory", ["both", "trajectories", "reflections", "none"])
def test_feedback_reaches_later_attempts_under_every_memory_that_shows_the_past(
    tmp_path, small_folder, memory
):
    path = tmp_path / "a.jsonl"
    made = {row["question"]: row for row in write(path)}
    settings = {"env.grader": GRADER, "env.data": path, "model.name": small_folder}
    settings |= {"trial.memory": memory, "eval.tasks": 1, "reply.max_tokens": 64}
    settings |= {"prompt.memory_window": 0, "prompt.reflect_window": 0}
    prompts = []

    def policy(messages):
        prompts.append(messages[-1]["content"])
        return "Hm. <action>E</action>"

    metrics = lamer_jax.evaluate(
        read_config("text_smol", settings | {"model.lora.rank": 0}), policy=policy
    )
    answer = made[prompts[0].split("The start:\n")[1].split("\n")[0]]["answer"]
    told = [[n for n in (1, 2) if f"attempt {n}:\n~{answer}{n}\n" in text] for text in prompts]
    expected = {"none": [[], [], []], "trajectories": [[], [1], [1, 2]]}
    assert told == expected.get(memory, [[], [1], [1], [2], [1, 2]])
    assert (metrics["eval/env_attempt"], metrics["eval/env_length"]) == (
        2,
        len("Hm. <action>E</action>"),
    )


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_trials_lead_back_to_their_rows_and_cut_feedback_is_counted(tmp_path, capsys, workers):
    path = tmp_path / "a.jsonl"
    made = {row["id"]: row for row in write(path, more="." * 40)}
    with Run(config(path, {"env.workers": workers}), tmp_path / "run", progress=False) as run:
        metrics = run.train().evaluate(out=tmp_path / "a.parquet")
        table = pq.read_table(tmp_path / "a.parquet").to_pylist()
        for trial in run.transcripts():
            assert trial.steps[0].before == made[trial.task_id]["question"]
            assert trial.steps[0].after.startswith(f"~{made[trial.task_id]['answer']}1")
    for row in table:
        own = made[row["task_id"]]
        assert (row["kind"], row["won"]) == (own["kind"], row["action"] == own["answer"])
        assert row["env_attempt"] == row["attempt"] and row["env_length"] == len(row["reply"])
        assert row["env_first"] == (1 if row["attempt"] == 1 else None)
    assert metrics["eval/env_attempt"] == statistics.fmean(row["attempt"] for row in table)
    assert metrics["eval/env_first"] == 1 and metrics["eval/cut_feedback"] == len(table)
    assert "Raise prompt.feedback_tokens" in capsys.readouterr().err


@pytest.mark.slow
def test_a_row_of_ones_own_is_played_and_a_changed_grader_is_refused(tmp_path, monkeypatch):
    write(path := tmp_path / "a.jsonl")
    with Run(config(path, {"eval.every": None}), tmp_path / "run", progress=False) as run:
        row = {"question": "mine", "answer": "B", "choices": ["B"]}
        assert run.train().play(start=row).won_in == 1
        assert run.play("q7").steps[0].before == "7?"
        with pytest.raises(LamerError, match="has no task 'q99'"):
            run.play("q99")
    monkeypatch.setattr("tests.helpers.questions.grade", only_feedback)
    with pytest.raises(LamerError, match=r"code of env\.grader has changed"):
        Run.load(tmp_path / "run")


@pytest.mark.slow
def test_a_hugging_face_dataset_keeps_its_splits(tmp_path, offline_datasets):
    for split, count in (("train", 64), ("test", 5)):
        part = {"problem": [f"{split} {n}" for n in range(count)], "answer": ["A"] * count}
        offline_datasets.Dataset.from_dict(part).to_parquet(tmp_path / f"{split}.parquet")
    env = Dataset(GRADER, id=str(tmp_path), question="problem")
    assert [*map(env.task_id, env.tasks("test"))] == [f"test/{n}" for n in range(5)]
    assert len(env.tasks("train")) + len(env.tasks("validation")) == 64 > len(env.tasks("train"))
    assert env.reset(env.tasks("test")[2]).text == "test 2" and env.step("A").won
    with pytest.raises(ValueError, match=r"Check env\.id"):
        Dataset(GRADER, id=str(tmp_path), split="dev")


def only_feedback(row, reply):
    return reply == row["answer"], reply == row["answer"], row.get("hint", "").format(**row)


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize("hint", ["It is {answer}.", ""])
def test_a_tiny_model_learns_from_feedback_and_not_without(tmp_path, hint):
    write(path := tmp_path / "a.jsonl", 4096, hint=hint)
    settings = {"env.grader": only_feedback, "env.data": path, "trial.attempts": 2}
    last = lamer_jax.train(load_config("text_tiny", settings), tmp_path / "run", False)[-1]
    print(last["eval/pass@1"], last["eval/pass@2"])
    # Two different guesses of four win half of the time.
    assert last["eval/pass@2"] >= 0.9 if hint else last["eval/pass_low@2"] < 0.5
