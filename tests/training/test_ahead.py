"""A run's programs compile side by side, once, and a second start takes them from the cache."""

import json
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

from lamer_jax.algorithm.programs import Program, Runner
from tests.helpers.gradients import TINY

# Prints each program that XLA compiles with its thread, and how many of them the cache lacked.
_START = """
import json, sys, threading, jax, lamer_jax
compiled, events = [], []
def listen(event, seconds, fun_name="", **_):
    if event.endswith("/backend_compile_duration"):
        compiled.append((fun_name, threading.current_thread() is threading.main_thread()))
jax.monitoring.register_event_duration_secs_listener(listen)
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
lamer_jax.train(lamer_jax.load_config("signpost_tiny", json.loads(sys.argv[1])), sys.argv[2])
print(json.dumps([compiled, sum(event.endswith("/cache_hits") for event in events)]))
"""


@pytest.fixture
def compilations():
    """The names of the programs that get compiled, each with whether the main thread did so."""
    found = []

    def listen(event, seconds, fun_name="", **_):
        if event.endswith("/backend_compile_duration"):
            found.append((fun_name, threading.current_thread() is threading.main_thread()))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield found
    jax.monitoring.unregister_event_duration_listener(listen)


def test_a_call_that_is_compiled_ahead_is_not_compiled_again(compilations):
    def double(x):
        return 2 * x

    runner, program = Runner(), Program(double)
    shape = jax.ShapeDtypeStruct((3,), np.float32)
    runner.compile_ahead([program.call("it", shape)] * 2)
    result = runner.run(program.call("it", np.ones(3, np.float32)))
    assert result.tolist() == [2, 2, 2] and runner.seconds > 0
    assert compilations == [("jit(double)", False)]


def test_a_failure_ahead_is_left_to_the_run_of_that_call(monkeypatch):
    def fail(self):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: no room")

    runner, call = Runner(), Program(lambda x: x + 1).call("it", np.int32(1))
    with monkeypatch.context() as patch:
        patch.setattr(jax.stages.Lowered, "compile", fail)
        runner.compile_ahead([call])
        runner.wait()
    assert runner.run(call) == 2


@pytest.mark.slow
def test_a_second_start_takes_every_program_from_the_cache(tmp_path, monkeypatch):
    """On four devices, where a sharding that was guessed wrong would compile a program twice."""
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.delenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS")
    settings = TINY | {"train.steps": 1, "eval.every": 1, "eval.tasks": 4, "log.report": False}
    settings |= {"train.tasks": 4, "mesh.data": 2, "mesh.fsdp": 2}
    settings["cluster.compilation_cache"] = str(tmp_path / "cache")

    def start(name):
        command = [sys.executable, "-c", _START, json.dumps(settings), tmp_path / name]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    compiled, _ = start("first")
    large = {f"jit({name})" for name in ("_training", "_evaluation", "_update", "_advantages")}
    in_main_thread = [is_main for name, is_main in compiled if name in large]
    assert in_main_thread == [False] * len(large)
    compiled, hits = start("second")
    assert hits == len(compiled) > len(large)


def test_no_program_runs_while_another_is_compiled_ahead():
    runner, ready = Runner(), Program(lambda x: x - 1).call("it", np.int32(1))
    runner.run(ready)
    later = Program(lambda x: x * 3).call("it", np.int32(1))
    runner.compile_ahead([later])
    runner.run(ready)
    assert later.signature() in later.program.compiled


def test_a_command_that_has_failed_does_not_wait_for_the_compiler():
    code = """
import sys, threading
from lamer_jax.cli.main import main
threading.Thread(target=threading.Event().wait, name="compile_0").start()
sys.exit(main())
"""
    done = subprocess.run([sys.executable, "-c", code, "nothing"], capture_output=True, timeout=120)
    assert done.returncode == 2 and b"Unknown command" in done.stderr
