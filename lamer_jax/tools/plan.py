"""`lamer plan`: whether a run fits a TPU slice or some GPUs, with neither at hand."""

import re
import sys
import textwrap
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from lamer_jax.algorithm import lowering
from lamer_jax.algorithm.bound import BoundEnvironment
from lamer_jax.algorithm.build import assemble
from lamer_jax.config import Config
from lamer_jax.distributed import mesh
from lamer_jax.errors import LamerError, exhausted, first_line
from lamer_jax.runtime import out_of_memory
from lamer_jax.sizing.devices import CARDS, JAX_SHARE, Card
from lamer_jax.tools import forecast, hlo, topologies

_GIB = 2**30
_CONTENTS = {
    "weights": "weights, the optimizer's state and the gradients together",
    "rollout": "rollout",
    "update": "update",
}
_HEADING = (
    f"{'one':34}{'memory':>11}{'kernels':>9}{'loops':>7}{'branches':>10}{'collectives':>13}"
    f"{'GB':>9}{'TFLOP':>9}{'bound':>12}"
)
_LEGEND = """\
Each row is one pass of a main loop on one device, with every context at its longest. `memory` is
that of the whole program. `loops` counts the inner loops of unknown length, and the other columns
include one pass of each. The host waits for the device once for each row, at each branch, and at
each pass of such a loop. `bound` is the time that the bytes or the FLOPs take at the card's peak
rates, without launches, waits or communication. Nothing was run, so it is not measured."""


def plan(config: Config, topology: str, layers: int | None = None, dump: str | None = None) -> None:
    """Prints what each device needs, and raises a `LamerError` if the run does not fit.

    `layers` shortens the model, and `dump` is a folder for the optimised HLO.
    """
    devices, count = _devices(topology)
    compiles = not isinstance(devices, mesh.Imagined)
    if dump is not None:
        if not compiles:
            raise LamerError(
                f"--dump needs a compiler, but the plan for {topology} is only an estimate. Use a "
                "topology that is compiled, such as h100:8."
            )
        Path(dump).expanduser().mkdir(parents=True, exist_ok=True)
    algorithm = assemble(config, devices, shape_only=True, layers=layers)
    for index, env in enumerate(algorithm.environments):
        if env.name:
            print(f"# {env.name}")
        with topologies.as_on_an_h100():
            too_large = _plan_one(env, count, compiles, dump, chooses_mesh=index == 0)
        if too_large:
            fixes = [
                f"No room for the {_CONTENTS[stage]}. {out_of_memory.advice(env.config, stage)}"
                for stage in too_large
            ]
            raise LamerError(f"The run does not fit {topology}. {' '.join(fixes)}")
    hours = forecast.hours(algorithm)
    if not compiles:
        hours += f" The rates are those of an H100, because {topology} does not name a kind of GPU."
    print(textwrap.fill(hours, 100), end="\n\n")
    run = "run" if layers is None else f"run with {algorithm.model.arch.layers} layer(s)"
    print(f"The {run} fits." if compiles else f"By this estimate the {run} fits.")


def _plan_one(
    env: BoundEnvironment, count: int, compiles: bool, dump: str | None, chooses_mesh: bool
) -> list[str]:
    """Prints the plan of one environment on `count` devices. Returns the stages that do not fit."""
    config, sizes = env.config, env.sizes
    capacity = sizes.job.device.memory
    hardware = env.model.hardware
    on_gpus = hardware.platform == "gpu"
    if on_gpus:
        env.dialogue.without_host()
    share = f", the {JAX_SHARE:.0%} that JAX takes by default" if on_gpus else ""
    print(
        f"{config.model.name}, {env.model.arch.layers} layer(s), on "
        f"{mesh.describe(hardware, count)}: {config.for_training().train.trials} trials a batch, "
        f"contexts of up to {env.dialogue.max_context} tokens, {env.model.dtype}, "
        f"{hardware.kernels}.\nEach device has {capacity / _GIB:.2f} GiB{share}.",
        flush=True,
    )
    if env.trains:
        print(f"Sizes: {sizes}.", forecast.use_of_replicas(sizes), sep="\n")
    table = list(forecast.meshes(env)) if chooses_mesh else []
    if table:
        print("", *table, "", sep="\n")
    estimate = sizes.memory()
    too_large: list[str] = []
    rows: list[str] = []
    state_bytes = estimate["update"]["weights"] + estimate["update"]["optimizer"]
    for stage, parts in estimate.items():
        if stage == "update" and not env.trains:
            continue
        need: float = sum(parts.values())
        listed = ", ".join(f"{name} {size / _GIB:.2f}" for name, size in parts.items())
        print(f"{stage:8}estimated {need / _GIB:6.2f} GiB: {listed}", flush=True)
        if compiles and state_bytes <= capacity and not too_large:
            need, text = _compiled(env, stage, parts["optimizer"])
            if text and dump is not None:
                file = f"{env.name}-{stage}.hlo".removeprefix("-")
                Path(dump, file).expanduser().write_text(text, encoding="utf-8")
            if text and on_gpus:
                program = hlo.Program(text)
                for scope, label in _passes(env)[stage].items():
                    cost = program.one_pass(program.loop(scope))
                    rows.append(_row(label, need, cost, CARDS["h100"]))
        if need > capacity:
            too_large.append(stage)
    if rows:
        print("", _HEADING, *rows, _LEGEND, "", sep="\n")
    if too_large and state_bytes + estimate["update"]["gradients"] > capacity:
        return ["weights"]  # No smaller batch would help.
    return too_large


def _devices(topology: str) -> tuple[list[Any] | mesh.Imagined, int]:
    """Returns the devices of a topology, and their number."""
    gpus = re.fullmatch(r"gpu:([1-9]\d{0,3})x([1-9]\d{0,3})GB", topology, re.IGNORECASE)
    if gpus:
        count = int(gpus[1])
        memory = int(int(gpus[2]) * _GIB * JAX_SHARE)
        return mesh.Imagined(count, "gpu", memory), count
    if topology.lower().startswith("h100"):
        devices = topologies.gpu_devices(topology)
    else:
        devices = topologies.tpu_devices(topology)
    return devices, len(devices)


def _compiled(env: BoundEnvironment, stage: str, optimizer: int) -> tuple[float, str]:
    """Compiles a stage. Returns the most bytes that a device holds, and the first program's HLO.

    `optimizer` is the size of the optimizer's state on a device. If the compiler finds no room, the
    bytes are infinite and the HLO is empty.
    """
    start = time.perf_counter()
    need = 0
    text = ""
    options: dict[str, Any] = {}
    if env.model.hardware.platform == "gpu":
        # CUB asks a real card how much memory a sort needs, so here XLA sorts by itself.
        options["xla_gpu_enable_cub_radix_sort"] = False
    print(f"Compiling the {stage}, which can take minutes.", file=sys.stderr)
    for traced in lowering.programs(env, stage):
        try:
            compiled = traced.lower().compile(options)
        except jax.errors.JaxRuntimeError as error:
            if not exhausted(error):
                raise
            print(f"{stage:8}refused by the compiler: {first_line(error)}")
            return np.inf, ""
        used = compiled.memory_analysis()
        if not text:
            text = compiled.as_text()
        held = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
        if stage == "rollout":
            # The rollout is not given the optimizer's state, which is on the device all the same.
            held += optimizer
        need = max(need, held + used.temp_size_in_bytes + used.generated_code_size_in_bytes)
    seconds = time.perf_counter() - start
    print(f"{stage:8}compiled  {need / _GIB:6.2f} GiB, in {seconds:.0f} s", flush=True)
    return need, text


def _passes(env: BoundEnvironment) -> dict[str, dict[str, str]]:
    """Returns the scopes of each stage's main loops, with a label for one pass of each loop."""
    lanes, prefill_lanes, prefill_tokens = env.sizes.training
    microbatch = env.sizes.longest_microbatch
    return {
        "rollout": {
            "decode": f"decoding step, {lanes} lanes",
            "prefill": f"prefill, {prefill_lanes * prefill_tokens:,} tokens",
        },
        "update": {"microbatch": f"microbatch, {microbatch.tokens:,} tokens"},
    }


def _row(label: str, need: float, cost: hlo.Cost, card: Card) -> str:
    """Returns the line of the table under `_HEADING` for one pass of a loop."""
    seconds = max(cost.bytes / card.bandwidth, cost.flops / card.flops)
    return (
        f"{label:34}{need / _GIB:7.2f} GiB{cost.kernels:9}{cost.loops:7}{cost.branches:10}"
        f"{cost.collectives:13}{cost.bytes / 1e9:9.2f}{cost.flops / 1e12:9.3f}"
        f"{seconds * 1e3:9.2f} ms"
    )
