"""The loggers, read back by their own makers' readers."""

import json

import pytest

from lamer_jax import load_config
from lamer_jax.storage import loggers
from lamer_jax.storage.metrics_writer import MetricsWriter
from lamer_jax.storage.workdir import Workdir
from tests.helpers.commands import finish, start

CONFIG = load_config("minesweeper_tiny")


@pytest.mark.slow
def test_tensorboard_shows_what_a_resumed_run_kept(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for steps, loss in ((range(5), 1.0), (range(3, 6), 2.0)):
        book = MetricsWriter(Workdir(tmp_path), CONFIG.log)
        for step in steps:
            book.log({"step": step, "train/loss": loss, "a": None, "b": float("nan")})
    MetricsWriter(Workdir(tmp_path), CONFIG.log).amend(5, {"eval/pass@1": 0.25})
    read = events.EventAccumulator(str(tmp_path)).Reload()
    assert {
        tag: [(e.step, e.value) for e in read.Scalars(tag)] for tag in read.Tags()["scalars"]
    } == {
        "train/loss": [(0, 1), (1, 1), (2, 1), (3, 2), (4, 2), (5, 2)],
        "eval/pass@1": [(5, 0.25)],
    }


@pytest.mark.parametrize("method", ["__init__", "log", "close"])
def test_a_failing_logger_or_report_is_named_once_and_stops_nothing(
    tmp_path, monkeypatch, capsys, method
):
    monkeypatch.setattr(loggers.TensorBoard, method, lambda *_: 1 / 0)
    book = MetricsWriter(workdir := Workdir(tmp_path), CONFIG.log)
    for step in range(3):
        book.log({"step": step})
        book.report(final=True)  # There is no config to report on.
    book.close()
    assert len(workdir.rows()) == 3
    said = sorted(line.split(":")[0] for line in capsys.readouterr().err.splitlines())
    assert said == ["TensorBoard failed", "The report failed"]


@pytest.mark.slow
def test_weights_and_biases_gets_one_run_for_a_workdir(tmp_path):
    pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    from tests.helpers.short_run import SETTINGS

    # Offline, and with all else off that could reach a network.
    env = {f"WANDB__DISABLE_{part}": "true" for part in ("STATS", "META", "MACHINE_INFO")}
    env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    env |= {"WANDB_BASE_URL": "http://127.0.0.1:9", "HOME": str(tmp_path)}
    workdir = Workdir(tmp_path / "run")
    for steps in (1, 2):
        settings = SETTINGS | {"train.steps": steps, "log.wandb_project": "mine"}
        flags = "--config=minesweeper_tiny", f"--workdir={workdir.path}"
        assert "failed" not in finish(start("train", *flags, settings=settings, env=env))
    runs, rows = set(), []
    for path in sorted((tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")):
        for record in map(Record.FromString, leveldb_records(path.read_bytes())):
            if record.HasField("run"):
                runs.add((record.run.project, record.run.run_id))
            if items := record.history.item:
                rows.append({i.key or i.nested_key[0]: json.loads(i.value_json) for i in items})
    assert runs == {("mine", (workdir.path / "wandb.id").read_text())}
    assert [(r["step"], r["eval/pass@3"]) for r in rows] == [
        (r["step"], r["eval/pass@3"]) for r in workdir.rows()
    ]


def leveldb_records(content):
    """After a header of 7 bytes, blocks of 32 KiB hold fragments: checksum, length, kind, data."""
    at, record = 7, b""
    while at + 7 <= len(content):
        if (left := -at % 2**15) and left < 7:
            at += left
            continue
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record, at = record + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield record
            record = b""
