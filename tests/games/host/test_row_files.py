"""A dataset's files, and which split each row is in."""

import csv
import datetime
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from envs_jax.host import Dataset, rows

GRADER = f"{__name__}:grade"
SPLITS = ("train", "validation", "test")
ANSWERS = ["007", "NA", "0.50", "null", "1e3", "2020-01-01", "True", "", " a,b;c ", 'x "y"\nz', "é"]
ROWS = [{"question": f"Q{n}?", "answer": answer} for n, answer in enumerate(ANSWERS)]


def grade(row, reply):
    return reply == row["answer"]


def jsonl(path, made):
    path.write_text("".join(json.dumps(row) + "\n" for row in made))
    return str(path)


def questions(env, split):
    return {env.reset(task).text for task in env.tasks(split)}


def assert_has_the_rows(env):
    assert len(env.tasks("all")) == len(ROWS)
    with pytest.raises(ValueError, match="Unknown split"):
        env.tasks("valid")
    for task, row in enumerate(ROWS):
        assert env.reset(task).text == row["question"] and env.step(row["answer"]).won, row


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("before", ["", "\ufeff", "\ufeffMy questions, 2026\r\n\r\n"])
def test_a_csv_file_as_people_save_it_keeps_every_cell_as_text(tmp_path, separator, before):
    writer = csv.DictWriter(text := io.StringIO(), ["question", "answer"], delimiter=separator)
    writer.writeheader()
    writer.writerows(ROWS)
    (tmp_path / "a.csv").write_bytes(f"{before}{text.getvalue()}\r\n{separator}\r\n".encode())
    env = Dataset(GRADER, str(tmp_path / "a.csv"))
    assert_has_the_rows(env)
    assert env.digest() == Dataset(GRADER, jsonl(tmp_path / "a.jsonl", ROWS)).digest()


def test_a_csv_file_may_have_choices_ids_and_splits(tmp_path):
    lines = ["id,question,choices,split", 'a,One?,"[""x"", ""y""]",train', ",Two?,,test"]
    (tmp_path / "a.csv").write_text("\n".join(lines))
    env = Dataset(GRADER, str(tmp_path / "a.csv"))
    assert [env.reset(0).actions, env.reset(1).actions] == [["x", "y"], []]
    assert (env.task_id(0), env.task_id(1), env.tasks("test")) == ("a", "2", [1])


def test_spaces_after_separators_and_on_blank_lines_are_no_content(tmp_path):
    (tmp_path / "a.csv").write_text("question, answer\n  \nOne?, 007\n")
    env = Dataset(GRADER, str(tmp_path / "a.csv"))
    assert env.tasks("all") == [0] and env.reset(0) and env.step("007").won


def test_a_parquet_file_has_the_same_rows(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert_has_the_rows(Dataset(GRADER, str(tmp_path / "a.parquet")))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", b"{}", "is no Parquet file"),
        ("a.csv", b"q,answer\n1,2\n", "has no column 'question'"),
        ("a.csv", b"question,answer\n1,2,3\n", "Put cells that hold ',' in quotes"),
        ("a.csv", b"question,a,a\n1,2,3\n", "two columns of one name"),
        ("a.csv", "question\né".encode("latin-1"), "is not UTF-8"),
        ("a.csv", b"question\n", "holds no row"),
        ("a.jsonl", b'{"question": "a"}\n{"question": NaN}', "line 2: .* the value is nan"),
        ("a.jsonl", b'{"question": [1]}', "must hold chat messages"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        Dataset(GRADER, str(tmp_path / name))


def test_chat_messages_are_shown_whole():
    system, user = {"role": "system", "content": "Be exact."}, {"role": "user", "content": "1+1?"}
    parts = {"role": "user", "content": [{"type": "text", "text": "2+2?"}]}
    assert rows.question_text([user]) == "1+1?"
    assert rows.question_text([system, parts]) == "Be exact.\n\n2+2?"
    answer = {"role": "assistant", "content": "2"}
    assert rows.question_text([user, answer, parts]) == "User: 1+1?\n\nAssistant: 2\n\nUser: 2+2?"
    with pytest.raises(ValueError, match="chat messages"):
        rows.question_text([{"role": "user", "content": [{"type": "image"}]}])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("named", [False, True])
def test_no_question_is_in_two_splits(tmp_path, seed, named):
    rng = random.Random(seed)
    spellings = ["Say {}.", "say  {}. ", "SAY {}."]
    made = [{"id": n, "question": rng.choice(spellings).format(n % 60)} for n in range(200)]
    for row in made if named else ():
        row["split"] = rng.choice(["train"] * 8 + ["test"])
    env = Dataset(GRADER, jsonl(tmp_path / "a.jsonl", made))
    numbers = [{task % 60 for task in env.tasks(split)} for split in SPLITS]
    assert all(numbers) and sum(map(len, numbers)) == len(set.union(*numbers)) == 60
    if named:
        assert env.tasks("test") == [row["id"] for row in made if row["split"] == "test"]


def test_a_rows_split_does_not_depend_on_its_other_columns(tmp_path):
    made = [{"question": f"{n}?"} for n in range(100)]
    more = [
        row | {"id": n, "day": datetime.date(2020, 1, 1), "b": b"1"} for n, row in enumerate(made)
    ]
    pq.write_table(pa.Table.from_pylist(more[::-1]), tmp_path / "b.parquet")
    a, b = (
        Dataset(GRADER, jsonl(tmp_path / "a.jsonl", made)),
        Dataset(GRADER, f"{tmp_path}/b.parquet"),
    )
    assert all(questions(a, split) == questions(b, split) for split in SPLITS)
    objects = [object(), object()]
    assert rows._as_json({"image": objects[0]}) == rows._as_json({"image": objects[1]})


def test_rows_with_one_question_can_be_told_apart(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"id": n, "question": "Guess."} for n in range(100)])
    assert Dataset(GRADER, path).tasks("test") == []
    assert 5 < len(Dataset(GRADER, path, group_by="id").tasks("test")) < 25


@pytest.mark.parametrize(
    ("options", "split"),
    [
        ({"split": "test"}, "test"),
        ({"split": "test[:11]"}, "test"),
        ({"data_files": "test"}, "test"),
        ({"data_files": "dev"}, "validation"),
    ],
)
def test_a_datasets_only_split_stays_held_out(tmp_path, offline_datasets, options, split):
    path = jsonl(tmp_path / "a.jsonl", ROWS)
    files = (
        {options["data_files"]: path} if "data_files" in options else {"train": path, "test": path}
    )
    env = Dataset(GRADER, id="json", **options | {"data_files": files})
    assert env.tasks(split) == env.tasks("all") and env.tasks("train") == []


def test_hugging_faces_readers_keep_text_too(tmp_path, offline_datasets):
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows([("question", "answer"), *(row.values() for row in ROWS)])
    assert_has_the_rows(Dataset(GRADER, id="csv", data_files=str(tmp_path / "a.csv")))
    dated = jsonl(tmp_path / "a.jsonl", [{"question": "When?", "answer": "2020-01-01"}])
    with pytest.raises(ValueError, match="'answer' into dates"):
        Dataset(GRADER, id="json", data_files=dated)
