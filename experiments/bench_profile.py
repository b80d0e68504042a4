"""Shows where a CPU spends the time of a training step.

Usage: python experiments/bench_profile.py [questions|minesweeper]

The argument names a workload of `lamer bench train`, which runs at its small size. The default is
`questions`.
"""

import collections
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

import lamer_jax
from lamer_jax.algorithm.programs import Call
from lamer_jax.bench import train_cases
from lamer_jax.cli.script import run_script
from lamer_jax.errors import LamerError

_MODEL = {"model.name": "HuggingFaceTB/SmolLM2-135M-Instruct", "model.dtype": "bfloat16"}
_COMPUTATION = re.compile(r"^%(\S+) \(.*\{\n((?:  .*\n)*)", re.MULTILINE)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (?:\(.*?\)|\S+) ([\w-]+)\((.*)", re.MULTILINE)
_MOVING = re.compile("copy|slice|gather|scatter|broadcast|convert|concatenate")


def kinds_of_work(hlo: str) -> dict[str, str]:
    """Returns the kind of work of each kernel in a compiled program, by the kernel's name."""
    computations = dict(_COMPUTATION.findall(hlo))
    kinds = {}
    for name, opcode, rest in _INSTRUCTION.findall(hlo):
        if opcode in ("while", "conditional", "call"):  # Their time is that of their kernels.
            continue
        called = re.search(r"calls=%([^\s,]+)", rest)
        text = f" {opcode}({rest}" + (computations[called[1]] if called else "")
        if " dot(" in text:
            with_weights = "jit(project)" in text
            kinds[name] = "products with weights" if with_weights else "products of attention"
        elif _MOVING.search(name):
            kinds[name] = "copying and converting"
        else:
            kinds[name] = "other arithmetic"
    return kinds


def profile(call: Call, run: Callable[[], Any]) -> None:
    """Prints the seconds of `run`, which makes that call, and each kind of work's share."""
    kinds = kinds_of_work(call.trace().lower().compile().as_text() or "")
    start, before = time.perf_counter(), os.times()
    jax.block_until_ready(run())
    seconds, after = time.perf_counter() - start, os.times()
    system, user = after.system - before.system, after.user - before.user
    print(
        f"{call.what}: {seconds:.1f} s, with {system / (system + user):.0%} of the CPU time in "
        "the operating system"
    )

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    spent: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(run())
        (path,) = Path(folder).rglob("*.xplane.pb")
        for plane in jax.profiler.ProfileData.from_file(str(path)).planes:
            for event in (event for line in plane.lines for event in line.events):
                if event.name in kinds:
                    spent[kinds[event.name]] += event.duration_ns
    for kind, nanoseconds in spent.most_common():
        print(f"  {nanoseconds / spent.total():4.0%} {kind}")


def main(args: list[str]) -> None:
    """Profiles the rollout and the update of a case's first step."""
    case = args[0] if args else "questions"
    if case not in train_cases.CASES:
        raise LamerError(f"Unknown case {case!r}. Choose from {', '.join(train_cases.CASES)}.")
    key = jax.random.key(0)
    with tempfile.TemporaryDirectory() as folder:
        train_cases.write_questions(Path(folder))
        config = train_cases.case_config(case, "small", _MODEL, Path(folder))
        with lamer_jax.build(config) as algorithm:
            (env,) = algorithm.environments
            state = algorithm.init(key)
            trials = algorithm.rollout(state.params, key, step=1)
            rollout = env.rollout_call(state.params, key, 1)
            profile(rollout, lambda: algorithm.rollout(state.params, key, step=1))

            advantages = algorithm.advantages(trials)
            jax.block_until_ready(algorithm.update(state, trials, advantages))
            update = env.update_call(state, trials, advantages, env.microbatching_for(trials))
            profile(update, lambda: algorithm.update(state, trials, advantages))


if __name__ == "__main__":
    run_script(main, __doc__)
