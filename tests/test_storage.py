"""Buckets, full disks, full devices and the compilation cache."""

import io
import os
import pathlib
import re
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import fakes
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from commands import finish, start, stored, untimed
from etils.epath import backend
from text_envs import COUNTER

from lamer_jax import LamerError, Transcript, load_config, train
from lamer_jax.config import CheckpointConfig
from lamer_jax.experiment.programs import Experiment
from lamer_jax.learn.update import TrainState
from lamer_jax.storage.checkpoints import Checkpoints
from lamer_jax.storage.workdir import Workdir

SHORT = {"train.steps": 1, "train.tasks": 2, "eval.tasks": 4, "trial.attempts": 1, "trial.turns": 1}


@pytest.fixture
def bucket(monkeypatch):
    """Puts objects in memory behind every gs:// path: no folders, no appending, no renaming."""
    objects = {}

    class Upload(io.BytesIO):
        def __exit__(self, *_):
            objects[self.path] = self.getvalue()

    def open_object(path, mode):
        if mode == "wb":
            upload = Upload()
            upload.path = path
            return upload
        assert mode == "rb"
        if path not in objects:
            raise FileNotFoundError(path)
        return io.BytesIO(objects[path])

    def names(path):
        return {key[len(path) + 1 :].split("/")[0] for key in objects if key.startswith(f"{path}/")}

    store = types.SimpleNamespace(
        open=open_object,
        exists=lambda path: path in objects or bool(names(path)),
        isdir=lambda path: bool(names(path)),
        listdir=names,
        glob=lambda pattern: [key for key in objects if key.startswith(pattern.split("*")[0])],
        stat=lambda path: types.SimpleNamespace(length=len(objects[path])),
        remove=objects.pop,
        mkdir=lambda *_, **__: None,
        makedirs=lambda *_, **__: None,
    )
    mine = property(lambda path: store if str(path).startswith("gs://") else backend.os_backend)
    monkeypatch.setattr("etils.epath.gpath._GPath._backend", mine)
    return store, objects


def test_a_bucket_holds_a_workdirs_files(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config, (store, objects) = load_config("minesweeper_tiny"), bucket
    run = Workdir("gs://mock/run")
    run.check(config)
    with run.claim(config, {"levels": "a"}):
        for step in range(3):
            run.log({"step": step})
            run.write_trials(step, "train", [Transcript("é", "train", step, 1, 1, ())])
        stamp = run.stamp()
        run.rewind(1)
        assert stamp != run.stamp()
    assert objects["gs://mock/run/metrics.jsonl"] == b'{"step": 0}\n{"step": 1}\n'
    assert len(store.listdir("gs://mock/run/trials")) == 4 and run.transcripts(1)[0].env == "é"
    assert run.config() == load_config("gs://mock/run/config.yaml") == config
    assert str(run.checkpoints) == "gs://mock/run/checkpoints" and not list(tmp_path.iterdir())
    with pytest.raises(LamerError, match="different experiment"):
        run.check(load_config("sokoban_tiny"))
    with pytest.raises(LamerError, match="as a string"):
        Workdir(pathlib.Path("gs://mock/run"))
    store.exists = lambda _: __import__("no_such_library")
    with pytest.raises(LamerError, match="Install the extra `gcs`"):
        Workdir("gs://mock/run")


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path):
    def run(steps, status, limit="resource.RLIM_INFINITY"):
        settings = SHORT | {"train.steps": steps, "checkpoint.keep": 1}
        # A limit on the size of files fails a write as a full disk does, and needs no root.
        first = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, [{limit}] * 2)"
        command = ["train", "--config=minesweeper_tiny", f"--workdir={tmp_path}"]
        return finish(start(*command, settings=settings, first=first), status)

    run(1, 0)
    before = stored(tmp_path, 1)
    assert re.search(r"error: Cannot save .* disk's space", run(2, 2, limit=15_000))
    jax.tree.map(np.testing.assert_array_equal, stored(tmp_path, 1), before)
    assert "Resuming at step 1" in run(2, 0)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["2"]


@pytest.mark.slow
def test_a_restart_finds_its_programs_compiled(tmp_path):
    settings = SHORT | {"cluster.compilation_cache": tmp_path / "cache"}
    env = {"JAX_COMPILATION_CACHE_DIR": "", "JAX_LOG_COMPILES": "1"}
    for steps in (1, 2):
        command = ["train", "--config=minesweeper_tiny", f"--workdir={tmp_path / 'run'}"]
        output = finish(start(*command, settings=settings | {"train.steps": steps}, env=env))
        for program in ("train_rollout", "eval_rollout", "learn"):
            assert (f"cache hit for 'jit__{program}'" in output) == (steps == 2)


@pytest.mark.slow
def test_a_text_environments_rollouts_are_kept_only_from_jax_0_11_on(tmp_path):
    settings = COUNTER | {"cluster.compilation_cache": tmp_path / "cache"}
    env = {"JAX_COMPILATION_CACHE_DIR": "", "JAX_LOG_COMPILES": "1"}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = ["train", "--config=minesweeper_tiny", f"--workdir={tmp_path / 'run'}"]
    for steps in (1, 2):
        output = finish(start(*command, settings=settings | {"train.steps": steps}, env=env))
    assert "cache hit for 'jit__learn'" in output
    for program in ("train_rollout", "eval_rollout"):
        assert (f"cache hit for 'jit__{program}'" in output) == (jax.__version_info__ >= (0, 11))
    last = untimed(tmp_path / "run")[2]
    assert last["train/turns"] >= 2 and last["train/failed_trials"] == 0


def test_a_save_that_outlasts_its_timeout_names_the_key_and_keeps_the_last(tmp_path, monkeypatch):
    state = TrainState.start(Experiment(load_config("minesweeper_tiny")).initial_model(), False)
    released, save = threading.Event(), ocp.StandardCheckpointHandler.async_save

    async def stalled(*args, **kwargs):
        return [*await save(*args, **kwargs), writer.submit(released.wait, 60)]

    with Checkpoints(tmp_path, CheckpointConfig(keep=1)) as checkpoints:
        checkpoints.save(1, state)
    monkeypatch.setattr(ocp.StandardCheckpointHandler, "async_save", stalled)
    with ThreadPoolExecutor(1) as writer:
        with (
            pytest.raises(
                LamerError, match=r"^Cannot save to \S+ it .* 1 s. Raise checkpoint.time"
            ),
            Checkpoints(tmp_path, CheckpointConfig(keep=1, timeout=1)) as checkpoints,
        ):
            checkpoints.save(2, state)
        released.set()
    with Checkpoints(tmp_path) as checkpoints:
        assert checkpoints.latest() == 1


def test_the_barriers_of_a_save_wait_for_as_long_as_the_key_says(tmp_path, monkeypatch):
    fakes.install(monkeypatch)
    waits = []
    monkeypatch.setattr(
        "orbax.checkpoint._src.multihost.multihost.get_barrier_sync_fn",
        lambda **_: lambda key, timeout_ms: waits.append(timeout_ms),
    )
    train(load_config("minesweeper_tiny", SHORT | {"checkpoint.timeout": 5000}), tmp_path, False)
    assert set(waits) == {5_000_000}
