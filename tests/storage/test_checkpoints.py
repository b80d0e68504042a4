"""Checkpoints under full disks, timeouts, damage and a change of owner."""

import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import lamer_jax
from lamer_jax import LamerError, load_config, train
from lamer_jax.algorithm.build import assemble
from lamer_jax.config import CheckpointConfig
from lamer_jax.learn.update import TrainState
from lamer_jax.storage import checkpoints
from lamer_jax.storage.checkpoints import Checkpoints
from lamer_jax.storage.checksums import checksums
from tests.helpers import fakes
from tests.helpers.algorithms import (
    first_params,
    state_of,
)
from tests.helpers.commands import finish, start, stored
from tests.helpers.short_run import ONE_STEP


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path):
    def run(steps, status, limit="resource.RLIM_INFINITY"):
        settings = ONE_STEP | {"train.steps": steps, "checkpoint.keep": 1}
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


def test_a_save_that_outlasts_its_timeout_names_the_key_and_keeps_the_last(tmp_path, monkeypatch):
    state = TrainState.start(first_params(assemble(load_config("minesweeper_tiny"))), False)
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
    train(load_config("minesweeper_tiny", ONE_STEP | {"checkpoint.timeout": 5000}), tmp_path, False)
    assert set(waits) == {5_000_000}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_files_whose_owner_has_no_name_resume(faked_in_tmp_path):
    lamer_jax.train(fakes.config({"train.steps": 1}), "run", progress=False)
    for path in Path("run").rglob("*"):
        os.chown(path, 54321, 54321)
    assert lamer_jax.train(fakes.config({"train.steps": 2}), "run", False)[-1]["step"] == 2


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
    algorithm = assemble(load_config("minesweeper_tiny"))
    like, state = (
        algorithm.model.shapes,
        state_of(algorithm, first_params(algorithm)),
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
                store.restore_model(2, like.params)
            refusals.append(str(error.value))
            with pytest.raises(LamerError, match="Cannot read"):
                store.read(2, like.params, list(checkpoints.named_leaves(like.params)))
    assert any("does not match its checksum" in refusal for refusal in refusals)
