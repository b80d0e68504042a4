"""Which programs a restarted run finds in the compilation cache."""

import os
import sys

import jax
import pytest

from tests.helpers.commands import finish, start, untimed
from tests.helpers.short_run import ONE_STEP
from tests.helpers.text_envs import COUNTER


@pytest.mark.slow
def test_a_restart_finds_its_programs_compiled(tmp_path):
    settings = ONE_STEP | {"cluster.compilation_cache": tmp_path / "cache"}
    env = {"JAX_COMPILATION_CACHE_DIR": "", "JAX_LOG_COMPILES": "1"}
    for steps in (1, 2):
        command = ["train", "--config=minesweeper_tiny", f"--workdir={tmp_path / 'run'}"]
        output = finish(start(*command, settings=settings | {"train.steps": steps}, env=env))
        for program in ("training", "evaluation", "update"):
            assert (f"cache hit for 'jit__{program}'" in output) == (steps == 2)


@pytest.mark.slow
def test_a_text_environments_rollouts_are_kept_only_from_jax_0_11_on(tmp_path):
    settings = COUNTER | {"cluster.compilation_cache": tmp_path / "cache"}
    env = {"JAX_COMPILATION_CACHE_DIR": "", "JAX_LOG_COMPILES": "1"}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = ["train", "--config=minesweeper_tiny", f"--workdir={tmp_path / 'run'}"]
    for steps in (1, 2):
        output = finish(start(*command, settings=settings | {"train.steps": steps}, env=env))
    assert "cache hit for 'jit__update'" in output
    for program in ("training", "evaluation"):
        assert (f"cache hit for 'jit__{program}'" in output) == (jax.__version_info__ >= (0, 11))
    last = untimed(tmp_path / "run")[2]
    assert last["train/turns"] >= 2 and last["train/failed_trials"] == 0
