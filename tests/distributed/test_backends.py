"""The platforms and the limits that JAX starts with. Each takes a process of its own."""

import json
import os
import subprocess
import sys

import pytest

from lamer_jax import LamerError
from lamer_jax.distributed import backends
from tests.helpers.commands import finish, start
from tests.helpers.text_envs import COUNTER

# A platform that is not called cpu, as cuda and tpu are not.
CHIP = """
import jax, jax.extend.backend, jax._src.xla_bridge
jax.extend.backend.register_backend_factory("chip", jax._src.xla_bridge.make_cpu_client)
"""
END = "--xla_cpu_collective_call_terminate_timeout_seconds"
WARN = "--xla_cpu_collective_call_warn_stuck_timeout_seconds"


def evaluation(settings=COUNTER, devices=1, first="", **env):
    env = {"PYTHONPATH": os.pathsep.join(sys.path)} | env
    settings = {key: value for key, value in settings.items() if key != "train.microbatch_tokens"}
    command = "eval", "--config=minesweeper_tiny"
    return start(*command, settings=settings, devices=devices, env=env, first=first)


def scores(output):
    return json.loads(output.splitlines()[-1])


def sleeper(tmp_path, seconds, axis):
    arguments = json.dumps({"seconds": seconds, "awake": str(tmp_path / "awake")})
    slow = {
        "env.entry": "tests.helpers.text_envs:Sleeper",
        "env.args": arguments,
        "env.timeout": 600,
    }
    return COUNTER | slow | {f"mesh.{axis}": 2}


@pytest.mark.slow
def test_a_text_environment_runs_when_the_platforms_leave_out_the_cpu():
    row = scores(finish(evaluation(first=CHIP, JAX_PLATFORMS="chip")))
    assert row["eval/trials"] == 4 and row["eval/failed_trials"] == 0


@pytest.mark.slow
def test_a_text_environment_is_refused_before_compiling_if_jax_started_without_a_cpu():
    process = evaluation(first=f"{CHIP}\njax.devices()", JAX_PLATFORMS="chip", JAX_LOG_COMPILES="1")
    (line,) = (line for line in finish(process, 2).splitlines() if "has no effect" not in line)
    assert line.endswith("JAX_PLATFORMS=chip,cpu.")


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "nothing"])
def test_the_added_cpu_does_not_stand_in_for_a_missing_accelerator(platform):
    quiet = "import logging; logging.disable()"  # A CUDA plugin logs a traceback without a GPU.
    output = finish(evaluation({}, first=quiet, JAX_PLATFORMS=platform, CUDA_VISIBLE_DEVICES=""), 2)
    assert f"error: JAX_PLATFORMS is {platform}, but JAX cannot start that" in output


def test_xla_knows_every_flag_and_the_library_sets_them_in_time():
    code = (
        "import os, jax, lamer_jax.api, lamer_jax.runtime.startup as startup\n"
        "with startup.running(lamer_jax.load_config('minesweeper_tiny')):\n"
        "    print(jax.numpy.ones(2).sum(), os.environ['XLA_FLAGS'])"
    )
    env = os.environ | {"XLA_FLAGS": "", "JAX_PLATFORMS": "cpu"}
    total, *flags = subprocess.check_output([sys.executable, "-c", code], env=env).decode().split()
    assert total == "2.0" and len(flags) == 7


@pytest.mark.parametrize("in_file", [False, True])
def test_the_users_flags_are_kept(monkeypatch, tmp_path, in_file):
    theirs = f"{END}=7 --xla_gpu_executable_warn_stuck_timeout=3 --xla_dump_to=/some/where"
    (tmp_path / "flags").write_text(theirs)
    monkeypatch.setattr(backends, "_started", lambda: False)
    monkeypatch.setenv("XLA_FLAGS", str(tmp_path / "flags") if in_file else theirs)
    backends.raise_limits()
    backends.raise_limits()
    flags = os.environ["XLA_FLAGS"]
    names = [flag.split("=")[0] for flag in flags.split()]
    assert flags.startswith(theirs) and len(set(names)) == len(names)
    assert WARN not in names and "--xla_gpu_executable_terminate_timeout" in names

    monkeypatch.setenv("XLA_FLAGS", "xla_dump_to=/some/where")
    with pytest.raises(LamerError, match="Start each flag with --"):
        backends.raise_limits()


@pytest.mark.slow
def test_devices_wait_for_an_environment_beyond_xlas_own_limits(tmp_path):
    """XLA warns after 20 seconds, and aborts 40 later."""
    output = finish(evaluation(sleeper(tmp_path, 70, "tensor"), devices=2, XLA_FLAGS=""))
    assert (tmp_path / "awake").exists() and scores(output)["eval/failed_trials"] == 0
    assert "stuck" not in output


@pytest.mark.slow
def test_a_users_own_limit_ends_the_wait(tmp_path):
    flags = f"{WARN}=2 {END}=3"
    process = evaluation(sleeper(tmp_path, 70, "tensor"), devices=2, XLA_FLAGS=flags)
    output = finish(process, None)
    assert "may be stuck" in output and "Termination timeout" in output


@pytest.mark.slow
def test_a_run_that_comes_too_late_for_the_limits_says_so():
    output = finish(evaluation(devices=2, first="import jax; jax.devices()", XLA_FLAGS=""))
    assert "JAX was in use before this run" in output and f"{END}=86400" in output
    assert scores(output)["eval/trials"] == 4
