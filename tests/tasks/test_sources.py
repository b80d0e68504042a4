"""Which edits of a user's environment or grader change its digest."""

import importlib
import linecache
import sys

import pytest

from lamer_jax import LamerError, load_config
from lamer_jax.algorithm.environments import open_environment
from lamer_jax.storage.workdir import Workdir
from lamer_jax.tasks.plugins import function_digests

GRADERS = """
import functools, os
def near(row, reply, tolerance): return abs(int(reply) - row["answer"]) <= tolerance
def make(tolerance):
    calls = 0
    def inner(row, reply):
        nonlocal calls
        calls += 1
        return near(row, reply, tolerance)
    return inner
class Near:
    def __init__(self, tolerance): self.tolerance, self.calls = tolerance, 0
    def __call__(self, row, reply):
        self.calls += 1
        return near(row, reply, self.tolerance)
LIMIT = int(os.environ["LIMIT"])
bound, closed, made = functools.partial(near, tolerance=LIMIT), make(LIMIT), Near(LIMIT)
def helped(row, reply): return near(row, reply, LIMIT)
def importing(row, reply):
    from late_helper import tolerance
    return near(row, reply, tolerance())
"""


@pytest.mark.parametrize("name", ["bound", "closed", "made", "helped", "importing"])
def test_a_digest_follows_a_graders_values_and_not_its_counters(tmp_path, monkeypatch, name):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "some_graders.py").write_text(GRADERS)
    digests = []
    for limit in ("0", "0", "9"):
        monkeypatch.setenv("LIMIT", limit)
        (tmp_path / "late_helper.py").write_text(f"def tolerance(): return {limit}\n")
        for module in ("some_graders", "late_helper"):
            sys.modules.pop(module, None)
        importlib.invalidate_caches()
        linecache.clearcache()
        for _ in digests:
            getattr(importlib.import_module("some_graders"), name)({"answer": 1}, "1")
        digests.append(function_digests({"env.grader": f"some_graders:{name}"}))
    assert digests[0] == digests[1] != digests[2]


SOURCE = """
from envs_jax.host import Observation, TextEnv
from helpers import PRICE, WORDS as NAMES, judge
PRIZES, calls = {"door": 1}, 0
STEPS = 100

def pay(won):
    return 10 * won - PRICE

class Base(TextEnv):
    LIMITS = (1, 2)
    def __init__(self):
        self.traps = 3
    def tasks(self, split):
        return range(100) if split == "train" else range(100, 200)

class Mine(Base):
    def reset(self, task):  # begins
        global calls
        calls += 1
        return Observation("a", NAMES)
    def step(self, action):
        return Observation("b", reward=pay(judge(action)) * PRIZES["door"])
---
PRICE = 0.5
WORDS = ["1"]
def judge(action):
    return action == "1"
"""


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("traps = 3", "traps = 1", {"environment"}),
        ("(1, 2)", "(1, 2, 3)", {"environment"}),
        ("10 * won", "20 * won", {"environment"}),
        ('"door": 1', '"door": 2', {"environment"}),
        ('action == "1"', "True", {"environment"}),
        ("PRICE = 0.5", "PRICE = 1", {"environment"}),
        ('["1"]', '["1", "2"]', {"environment"}),
        ("range(100, 200)", "range(100, 105)", {"environment", "splits"}),
        ("# begins", "# starts\n", set()),
        ("STEPS = 100", "STEPS = 2000", set()),
    ],
)
def test_which_edits_of_an_environment_are_noticed(tmp_path, monkeypatch, old, new, changed):
    config = load_config("webshop_tiny", {"env.name": "custom", "env.entry": "mine:Mine"})

    def digested(source, folder):
        folder.mkdir()
        for name, text in zip(("mine", "helpers"), source.split("---"), strict=True):
            (folder / f"{name}.py").write_text(text)
            sys.modules.pop(name, None)
        monkeypatch.syspath_prepend(folder)
        importlib.invalidate_caches()
        return open_environment(config).digests()

    workdir = Workdir(tmp_path / "run")
    with workdir.claim(config, digested(SOURCE, tmp_path / "a")):
        pass
    sys.modules["mine"].Mine().reset(0)  # What a game counts as it plays is no edit.
    assert not workdir.changed(open_environment(config).digests())
    now = digested(SOURCE.replace(old, new), tmp_path / "b")
    assert workdir.changed(now) - {"env.entry values"} == changed
    if changed:
        with pytest.raises(
            LamerError, match=r"If it does the same, delete .* from .*digests\.json"
        ):
            workdir.check_content(config, now)
    else:
        workdir.check_content(config, now)
