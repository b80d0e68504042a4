"""Our side of `lamer bench train`, in a process apart.

The folder holds `options.json` and `result.json`, to which each figure is added as it comes.
It gets `config.yaml` and `steps.npz`, for the baseline.
"""

import concurrent.futures
import dataclasses
import functools
import json
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from lamer_jax.bench import generation, limits, step, train_report, workload
from lamer_jax.bench.machine import describe_machine
from lamer_jax.bench.random_arrays import random_model
from lamer_jax.config import Config
from lamer_jax.config.files import to_yaml, with_overrides
from lamer_jax.distributed import cuda
from lamer_jax.errors import LamerError, exhausted, first_line
from lamer_jax.experiment import out_of_memory
from lamer_jax.experiment.programs import Experiment
from lamer_jax.model import kernel_check
from lamer_jax.model.attention import Kernels
from lamer_jax.rollout.loop import Probe
from lamer_jax.sizing.devices import capacity

_FULLEST = 0.8  # of the device's memory, by an estimate that leaves out the compiler's own needs
_ON_A_CPU = 8 * 2**30  # the most that full training may take there
GAP_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.05}


def require(name: str, value: float, limit: float, kernels: Kernels) -> None:
    """Raises a `LamerError` if the `value` of a check is over its `limit`."""
    if not value <= limit:  # NaN fails too.
        other = "blockwise" if kernels.cache == "plain" else "plain"
        raise LamerError(
            f"The check of {name} failed with {kernels}: {value:.2g} is not within {limit:g}. "
            f"Do not train so. Try --config.model.attention={other}, and report this output."
        )


class Benchmark:
    def __init__(self, folder: Path, to_stderr: bool) -> None:
        self.folder, self.out = folder, sys.stderr if to_stderr else sys.stdout
        self.result = json.loads((folder / "result.json").read_text())

    def record(self, text: Callable[[dict[str, Any]], str] | None, **figures: Any) -> None:
        self.result |= figures
        (self.folder / "result.json").write_text(json.dumps(self.result))
        if text:
            print(text(self.result), file=self.out, flush=True)

    def run(self) -> None:
        self.device = device = jax.local_devices()[0]
        self.work = work = workload.CPU if device.platform == "cpu" else workload.ACCELERATOR
        experiment, lora_is_forced = self.fitting_experiment()
        alone = self.generation(experiment)
        self.record(
            train_report.heading,
            machine=describe_machine(device, "jaxlib"),
            platform=device.platform,
            dtype=experiment.dtype,
            attention=str(experiment.hardware.kernels),
            lora_rank=experiment.config.model.lora.rank,
            lora_is_forced=lora_is_forced,
            remat=experiment.sizes.longest_microbatch.remat,
        )
        self.check_attention(experiment)

        model, probe = (
            experiment.abstract_state().model,
            Probe(step.reply_limits(work.mean_reply)),
        )
        traces: dict[str, Callable[[], Any]] = {
            "update": lambda: experiment.traced("update")[0],
            "rollout": lambda: experiment.train_rollout.trace(model, 1, probe=probe),
            "prefill": lambda: alone.traced_prefill(work.prefill_lanes),
        }
        for lanes in workload.LANES:
            traces[f"decoding {lanes}"] = functools.partial(alone.traced_decode, lanes)
        programs = self.compile(traces)

        self.time_step(experiment, programs["rollout"], programs["update"])
        bandwidth = limits.bandwidth(device)
        self.record(None, bandwidth=bandwidth._asdict(), decoding=[])
        for lanes in workload.LANES:
            row = alone.time_decode(programs[f"decoding {lanes}"], lanes)
            row["share_of_bandwidth"] = row["bytes"] / row["seconds"] / bandwidth.per_second
            self.record(train_report.decoding, decoding=[*self.result["decoding"], row])
        row = alone.time_prefill(programs["prefill"], work.prefill_lanes)
        self.record(train_report.prefill, prefill=row)

    def experiment(self, config: Config) -> Experiment:
        return Experiment(config, [self.device], shape_only=True, layers=self.result["layers"])

    def fitting_experiment(self) -> tuple[Experiment, bool]:
        """Takes LoRA if full training does not fit and no rank is given, and says whether so."""
        settings = self.result["overrides"] | {"model.name": workload.MODELS[self.result["model"]]}
        experiment, room = self.experiment(self.work.config(settings)), capacity(self.device)
        need = max(sum(parts.values()) for parts in experiment.sizes.memory().values())
        most = min(_FULLEST * room, _ON_A_CPU if self.device.platform == "cpu" else room)
        if forced := need > most and "model.lora.rank" not in settings:
            config = self.work.config(settings | {"model.lora.rank": workload.LORA_RANK})
            experiment = self.experiment(config)
        if (state := out_of_memory.device_bytes(experiment.abstract_state())) > _FULLEST * room:
            raise LamerError(
                f"The weights and the optimizer take {state / 2**30:.0f} GiB, and this "
                f"{self.device.platform.upper()} has {room / 2**30:.0f} GiB for everything. "
                "Use fewer layers, as in --layers=2, or a smaller --model."
            )
        return experiment, forced

    def generation(self, experiment: Experiment) -> generation.Generation:
        """The model as a server would run it, with prompts so short that the most lanes fit."""
        arch, size, reply = experiment.arch, jnp.dtype(experiment.dtype).itemsize, self.work.reply
        weights = sum(x.size for x in jax.tree.leaves(experiment.abstract_state().model))
        free = _FULLEST * capacity(self.device) / size - weights
        prompt, entries = self.work.prompt, max(workload.LANES) * generation.entries_cached(arch)
        while prompt > reply and (prompt + reply) * entries > free:
            prompt //= 2
        settings = {"model.lora.rank": 0, "reply.mask": "none"}
        settings |= {"reply.max_tokens": reply, "reply.reflection_tokens": reply}
        served = self.experiment(with_overrides(experiment.config, settings))
        return generation.Generation(served, prompt, self.work.repeats)

    def check_attention(self, experiment: Experiment) -> None:
        kernels, limit = (
            experiment.hardware.kernels,
            kernel_check.ATTENTION_TOLERANCE[experiment.dtype],
        )
        for measure in (kernel_check.cache_errors, kernel_check.update_errors):
            try:
                errors = measure(experiment.arch, experiment.dtype, kernels)
            except (
                RuntimeError,
                NotImplementedError,
            ) as error:  # cuDNN is old, missing or refuses.
                if exhausted(error):
                    raise
                raise LamerError(
                    f"This device cannot run {kernels}: {first_line(error)[:300]}. Check its "
                    "libraries, or try another --config.model.attention."
                ) from error
            for name, value in errors.items():
                self.check(f"attention: {name}", value, limit, experiment)

    def check(self, name: str, value: float, limit: float, experiment: Experiment) -> None:
        row = {
            "value": value if math.isfinite(value) else None,
            "limit": limit,
            "ok": value <= limit,
        }
        self.record(train_report.check, checks=self.result.get("checks", {}) | {name: row})
        require(name, value, limit, experiment.hardware.kernels)

    def compile(self, traces: dict[str, Callable[[], Any]]) -> dict[str, Any]:
        """XLA compiles in other threads while this one traces. Timing waits for all of them."""
        print(f"Compiling {len(traces)} programs, which can take minutes.", file=sys.stderr)
        start, seconds = time.perf_counter(), dict.fromkeys(traces, 0.0)

        def finish(name: str, lowered: Any) -> Any:
            begun = time.perf_counter()
            program = lowered.compile()
            seconds[name] += time.perf_counter() - begun
            return program

        with concurrent.futures.ThreadPoolExecutor(self.result["machine"]["cores"]) as pool:
            futures = {}
            for name, trace in traces.items():
                begun = time.perf_counter()
                lowered = trace().lower()
                seconds[name] = time.perf_counter() - begun
                futures[name] = pool.submit(finish, name, lowered)
        programs = {name: future.result() for name, future in futures.items()}
        figures = {"seconds": time.perf_counter() - start, "programs": seconds}
        self.record(train_report.compiling, compile=figures)
        return programs

    def time_step(self, experiment: Experiment, roll_out: Callable, learn: Callable) -> None:
        def once() -> tuple[dict[str, float], tuple]:
            model = random_model(experiment.abstract_state().model)
            train_state = jax.block_until_ready(experiment.start_state(model))
            start = time.perf_counter()
            trials = jax.block_until_ready(
                roll_out(experiment.train_rollout.given, train_state.model, 1)
            )
            middle = time.perf_counter()
            results = jax.block_until_ready(learn(experiment.scalars, train_state, trials, 1))[1:]
            end = time.perf_counter()
            times = {"rollout_seconds": middle - start, "update_seconds": end - middle}
            return times | {"seconds": end - start}, jax.device_get((trials, *results))

        times, (trials, learned, advantage) = once()
        gap, limit = float(learned["logprob_gap"]), GAP_TOLERANCE[experiment.dtype]
        self.check("logprob_gap", gap, limit, experiment)
        if skipped := int(learned["skipped_updates"]):
            require("gradients that are not finite", skipped, 0, experiment.hardware.kernels)
        for _ in range(self.work.warm_steps):
            times, (trials, learned, advantage) = once()

        figures = times | step.work_done(experiment, trials, learned)
        figures |= {"repeats": 1, "peak_bytes": out_of_memory.peak_bytes()}
        figures["lanes"] = experiment.sizes.training.lanes
        figures["shape"] = dataclasses.asdict(dataclasses.replace(experiment.arch, lora=None))
        peak = limits.flops(self.device, experiment.dtype)
        figures["update_flops_per_second"] = figures["update_flops"] / figures["update_seconds"]
        figures["update_share_of_peak"] = figures["update_flops_per_second"] / peak.per_second
        self.record(train_report.step, step=figures, flops=peak._asdict())
        (self.folder / "config.yaml").write_text(to_yaml(experiment.config), encoding="utf-8")
        step.write_steps(self.folder / "steps.npz", trials, advantage, experiment.dialogue)


def measure(folder: Path) -> None:
    benchmark = Benchmark(folder, **json.loads((folder / "options.json").read_text()))
    try:
        benchmark.run()
    except LamerError as error:
        benchmark.record(None, error=str(error))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not exhausted(error):
            raise
        mend = "Free the device of other programs, or use fewer --layers or a smaller --model."
        benchmark.record(None, error=f"Out of device memory ({first_line(error)[:200]}). {mend}")


if __name__ == "__main__":
    # A program from the cache would pass for one that compiles quickly.
    jax.config.update("jax_enable_compilation_cache", False)
    cuda.preload_nvrtc_builtins()
    os.chdir(sys.argv[1])  # Elsewhere a folder of the model's name might be read in its place.
    try:
        measure(Path.cwd())
    except KeyboardInterrupt:  # The command says so.
        sys.exit(130)
