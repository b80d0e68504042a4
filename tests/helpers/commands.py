"""Runs `lamer` in processes of its own, and reads what it leaves."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp

_MAIN = "import sys; from lamer_jax.cli.main import main; sys.exit(main())"
OF_THE_LANES = ("/cache_reuse", "/useful_lanes", "/tokens_per_trained_token")
OF_THE_LANES += ("/update_tokens",)  # Each replica passes a shared prefix itself.


def start(*args, settings=None, devices=1, env=None, first=""):
    flags = [f"--config.{key}={value}" for key, value in (settings or {}).items()]
    return subprocess.Popen(
        [sys.executable, "-c", f"{first}\n{_MAIN}", *args, *flags],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def stop(metrics, trials):
    print("called back")
    return {"stop": True}


def addresses(processes=2):
    """Each process's flags for a cluster on 127.0.0.1."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        common = [f"--coordinator=127.0.0.1:{server.getsockname()[1]}", f"--processes={processes}"]
    return [[*common, f"--process_id={i}"] for i in range(processes)]


def finish(process, status=0, timeout=600):
    """The output of a process that must end with `status`, or for None with any failure."""
    try:
        output = "".join(filter(None, process.communicate(timeout=timeout)))
    finally:
        process.kill()
    assert process.returncode != 0 if status is None else process.returncode == status, output
    assert "Traceback" not in output, output
    return output


def wait_for(process, condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, finish(process, process.returncode)
        assert time.monotonic() < deadline
        time.sleep(0.002)


def logged(workdir):
    path = workdir / "metrics.jsonl"
    return path.read_text().count("\n") - 1 if path.exists() else -1


def untimed(workdir):
    rows = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in row.items() if not k.startswith("time/")} for row in rows]


def stored(workdir, step, item="model"):
    """A checkpoint's arrays, read with Orbax alone."""
    path = workdir / "checkpoints" / str(step) / item
    with ocp.PyTreeCheckpointer() as reader:
        names = reader.metadata(path).item_metadata.tree
        kinds = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
        return reader.restore(path, restore_args=kinds)


def assert_same_run(ours, theirs, step, rate, but=()):
    """The same trials, and up to rounding the same metrics, gradients and weights."""
    for kind in ("train", "eval"):
        a, b = (
            re.sub(", advantage.*|Task id: .*\n", "", path.read_text())
            for path in (w / "trials" / f"step-{step:06d}-{kind}.txt" for w in (ours, theirs))
        )
        assert a == b
    for a, b in zip(untimed(ours)[: step + 1], untimed(theirs)[: step + 1], strict=True):
        for name in (name for name in b if not name.endswith(OF_THE_LANES + but)):
            assert a[name] == b[name] or np.isclose(a[name], b[name], 1e-4, 1e-5), name
    assert untimed(theirs)[step]["train/grad_norm"] > 0.01
    a, b = stored(ours, step, "adam"), stored(theirs, step, "adam")
    for name in b:
        np.testing.assert_allclose(a[name], b[name], atol=1e-3 * abs(b[name]).max(), err_msg=name)
    a, b = stored(ours, step), stored(theirs, step)
    for name in b:  # Adam scales even the rounding of a gradient near 0 up towards the rate.
        np.testing.assert_allclose(a[name], b[name], atol=rate / 10, rtol=0, err_msg=name)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def saved(workdir):
    return sorted(int(path.name) for path in Path(workdir, "checkpoints").iterdir())
