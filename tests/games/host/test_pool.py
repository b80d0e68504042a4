"""Environments that raise, hang or die, and the processes that they run in."""

import collections
import os
import subprocess
import sys
import time
from contextlib import closing

import pytest

from envs_jax.host.pool import Pool
from envs_jax.host.serving import Failure, Request
from tests.helpers.paths import ROOT
from tests.helpers.text_envs import Counter


def alive(pid):
    found = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return found.stdout.strip()[:1] not in ("", "Z")


@pytest.mark.parametrize(
    ("fault", "workers", "words"),
    [
        ("raise", 0, ["text_envs.py", "KeyError: 'no such thing'"]),
        ("exit", 0, ["SystemExit"]),
        ("nan", 0, ["The reward nan"]),
        ("tuple", 0, ["must return an Observation, not a tuple"]),
        ("hang", 0, ["time.sleep(30)", "did not answer within 2 seconds"]),
        ("raise", 1, ["text_envs.py", "KeyError: 'no such thing'"]),
        ("freeze", 1, ["text_envs.py", "in step", "did not answer within 2 seconds"]),
        ("die", 1, ["has died, with status 7"]),
    ],
)
def test_a_fault_ends_one_game_and_its_neighbour_goes_on(tmp_path, fault, workers, words):
    arguments, causes = {"faults": {"1": fault, "2": "print"}, "pids": str(tmp_path)}, []
    timeout = 2 if fault in ("hang", "freeze") else 60
    with closing(Pool("tests.helpers.text_envs:Counter", arguments, workers, timeout)) as pool:
        first = pool.play([Request(0, 1, ["a"]), Request(1, 2, ["b"])])
        requests = [Request(0, 1, ["a", "a"]), Request(1, 2, ["b", "b"]), Request(0, 3, [])]
        failed, won, new = pool.play(requests, lambda _, cause: causes.append(cause.cause))
    assert [seen.text for seen in first] == [" a", " b"]
    assert failed.on_action == (fault in ("raise", "exit", "nan", "tuple"))
    assert (won.text, won.won, won.done, new.text) == (" bb", True, True, " 3")
    assert len(causes) == 1 and all(word in causes[0] for word in words), causes
    pids = {int(path.name) for path in tmp_path.iterdir()}
    assert not any(map(alive, pids)) if workers else pids == {os.getpid()}
    assert all(
        isinstance(x, Failure) for x in pool.play(requests)
    )  # A rollout may outlast its run.


def test_text_environments_need_no_jax():
    modules = ", ".join(f"envs_jax.host.{name}" for name in ("worker", "webshop", "alfworld"))
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'jax' not in sys.modules"],
        check=True,
    )


def test_a_frozen_worker_and_its_child_do_not_outlive_a_killed_run(tmp_path):
    code = f"""
from envs_jax.host.pool import Pool, Request
arguments = {{"faults": {{"0": "freeze"}}, "pids": {str(tmp_path)!r}}}
Pool("tests.helpers.text_envs:Counter", arguments, 1, 600).play([Request(0, 0, ["a", "a"])])
"""
    run = subprocess.Popen([sys.executable, "-c", code], cwd=ROOT)
    deadline = time.monotonic() + 120
    while len(list(tmp_path.iterdir())) < 2 and time.monotonic() < deadline:
        time.sleep(0.05)
    time.sleep(0.3)
    worker, child = (int(path.name) for path in tmp_path.iterdir())
    assert alive(worker) and alive(child)
    run.kill()
    run.wait()
    while alive(worker) or alive(child):
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Flaky(Counter):
    """Each reset fails twice before it works. Task 3 never resets, and task 2 calls a judge."""

    tries = collections.Counter()  # noqa: RUF012

    def reset(self, task):
        self.tries[task] += 1
        if task == 3 or (task == 0 and self.tries[task] < 3):
            raise KeyError(task)
        return super().reset(task)

    def step(self, action):
        raise ConnectionRefusedError if self.task == 2 else ValueError


def test_only_a_raise_on_the_latest_action_is_the_agents_loss():
    pool = Pool(f"{__name__}:Flaky", {}, 0, 60)
    requests = [Request(0, 0, []), *(Request(task, task, ["a"]) for task in (1, 2, 3))]
    first, *failures = pool.play([*requests, Request(4, 1, ["a", "b"])])
    pool.close()
    assert first.text == " 0" and [each.on_action for each in failures] == [True, *[False] * 3]
