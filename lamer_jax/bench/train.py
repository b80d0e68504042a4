"""Checks and times a machine for `lamer bench train`, on random weights.

It runs in its own process, in a folder with `options.json` and `result.json`. Each figure is added
to `result.json` as soon as it is measured.
"""

import concurrent.futures
import functools
import json
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lamer_jax.algorithm import lowering
from lamer_jax.algorithm.bound import BoundEnvironment
from lamer_jax.algorithm.build import assemble
from lamer_jax.algorithm.core import Algorithm
from lamer_jax.bench import generation, limits, train_report, workload
from lamer_jax.bench.machine import describe_machine
from lamer_jax.bench.random_arrays import random_model
from lamer_jax.config import Config
from lamer_jax.config.overrides import with_overrides
from lamer_jax.distributed import cuda
from lamer_jax.errors import LamerError, exhausted, first_line
from lamer_jax.model import kernel_check
from lamer_jax.model.attention import Kernels
from lamer_jax.rollout.trials import Trials
from lamer_jax.runtime import out_of_memory
from lamer_jax.sizing.devices import capacity
from lamer_jax.tasks import seeds

# The share of a device's memory to fill, by an estimate that leaves out the compiler's own needs.
_FULLEST = 0.8
_MOST_CPU_BYTES = 8 * 2**30  # the most that full training may take on a CPU
GAP_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.05}
# The standard deviation of a reply's log length. Nine replies in ten lie within a factor of 3.7.
_SPREAD = 0.8
_SHORTEST = 32  # tokens, which leave room for any action


def require(name: str, value: float, limit: float, kernels: Kernels) -> None:
    """Raises a `LamerError` if the `value` of a check is over its `limit`."""
    if not value <= limit:  # NaN fails too.
        other = "blockwise" if kernels.cache == "plain" else "plain"
        raise LamerError(
            f"The check of {name} failed with {kernels}: {value:.2g} is not within {limit:g}. Do "
            f"not train with these kernels. Try --config.model.attention={other}, and report this "
            "output."
        )


class Benchmark:
    """Checks and times one device, and keeps the figures in the folder's `result.json`."""

    def __init__(self, folder: Path, to_stderr: bool) -> None:
        self.folder = folder
        self.out = sys.stderr if to_stderr else sys.stdout
        self.result = json.loads((folder / "result.json").read_text())

    def record(self, text: Callable[[dict[str, Any]], str] | None, **figures: Any) -> None:
        """Adds figures to `result.json`. If `text` is given, prints what it makes of the result."""
        self.result |= figures
        (self.folder / "result.json").write_text(json.dumps(self.result))
        if text:
            print(text(self.result), file=self.out, flush=True)

    def run(self) -> None:
        """Checks the attention kernels, and then times a training step, decoding and prefill."""
        self.device = device = jax.local_devices()[0]
        self.work = work = workload.CPU if device.platform == "cpu" else workload.ACCELERATOR
        algorithm, lora_is_forced = self.fitting_algorithm()
        env = algorithm.environments[0]
        generator = self.generation(env)
        self.record(
            train_report.heading,
            machine=describe_machine(device, "jaxlib"),
            platform=device.platform,
            dtype=env.model.dtype,
            attention=str(env.model.hardware.kernels),
            lora_rank=env.config.model.lora.rank,
            lora_is_forced=lora_is_forced,
            remat=env.sizes.longest_microbatch.remat,
        )
        self.check_attention(env)

        reply_limit = _reply_limits(work.mean_reply)
        traces: dict[str, Callable[[], Any]] = {
            "update": lambda: lowering.update(env),
            "rollout": lambda: lowering.rollout(env, reply_limit=reply_limit),
            "prefill": lambda: generator.traced_prefill(work.prefill_lanes),
        }
        for lanes in workload.LANES:
            traces[f"decoding {lanes}"] = functools.partial(generator.traced_decode, lanes)
        programs = self.compile(traces)

        self.time_step(algorithm, programs["rollout"], programs["update"])
        bandwidth = limits.bandwidth(device)
        self.record(None, bandwidth=bandwidth._asdict(), decoding=[])
        for lanes in workload.LANES:
            row = generator.time_decode(programs[f"decoding {lanes}"], lanes)
            row["share_of_bandwidth"] = row["bytes"] / row["seconds"] / bandwidth.per_second
            self.record(train_report.decoding, decoding=[*self.result["decoding"], row])
        row = generator.time_prefill(programs["prefill"], work.prefill_lanes)
        self.record(train_report.prefill, prefill=row)

    def algorithm(self, config: Config) -> Algorithm:
        """Returns a config's algorithm on this device, from the model's shape alone."""
        return assemble(config, [self.device], shape_only=True, layers=self.result["layers"])

    def fitting_algorithm(self) -> tuple[Algorithm, bool]:
        """Returns an algorithm that fits the device, and whether LoRA was forced on it.

        LoRA is forced if full training does not fit and the user has given no rank.
        """
        settings = self.result["overrides"] | {"model.name": workload.MODELS[self.result["model"]]}
        algorithm = self.algorithm(self.work.config(settings))
        device_bytes = capacity(self.device)
        estimate = algorithm.environments[0].sizes.memory()
        needed_bytes = max(sum(parts.values()) for parts in estimate.values())
        budget = _FULLEST * device_bytes
        if self.device.platform == "cpu":
            budget = min(budget, _MOST_CPU_BYTES)
        lora_is_forced = needed_bytes > budget and "model.lora.rank" not in settings
        if lora_is_forced:
            config = self.work.config(settings | {"model.lora.rank": workload.LORA_RANK})
            algorithm = self.algorithm(config)
        state_bytes = out_of_memory.device_bytes(algorithm.model.shapes)
        if state_bytes > _FULLEST * device_bytes:
            raise LamerError(
                f"The weights and the optimizer take {state_bytes / 2**30:.0f} GiB, and this "
                f"{self.device.platform.upper()} has {device_bytes / 2**30:.0f} GiB for "
                "everything. Use fewer layers, as in --layers=2, or a smaller --model."
            )
        return algorithm, lora_is_forced

    def generation(self, env: BoundEnvironment) -> generation.Generation:
        """Returns the benchmark of decoding and prefill, for the model as a server would run it.

        The prompts are shortened until the cache for the largest number of lanes fits.
        """
        entry_bytes = jnp.dtype(env.model.dtype).itemsize
        weights = sum(x.size for x in jax.tree.leaves(env.model.shapes.params))
        free_entries = _FULLEST * capacity(self.device) / entry_bytes - weights
        entries_per_position = max(workload.LANES) * generation.entries_cached(env.model.arch)
        prompt, reply = self.work.prompt, self.work.reply
        while prompt > reply and (prompt + reply) * entries_per_position > free_entries:
            prompt //= 2
        settings = {
            "model.lora.rank": 0,
            "reply.mask": "none",
            "reply.max_tokens": reply,
            "reply.reflection_tokens": reply,
        }
        served = self.algorithm(with_overrides(env.config, settings)).environments[0]
        return generation.Generation(served, prompt, self.work.repeats)

    def check_attention(self, env: BoundEnvironment) -> None:
        """Checks the attention kernels of sampling and of the update, and raises if one fails."""
        kernels = env.model.hardware.kernels
        limit = kernel_check.ATTENTION_TOLERANCE[env.model.dtype]
        for measure in (kernel_check.cache_errors, kernel_check.update_errors):
            try:
                errors = measure(env.model.arch, env.model.dtype, kernels)
            except (RuntimeError, NotImplementedError) as error:
                # cuDNN may be too old or missing, or may refuse these shapes.
                if exhausted(error):
                    raise
                raise LamerError(
                    f"This device cannot run {kernels}: {first_line(error)[:300]}. Check its "
                    "libraries, or try another --config.model.attention."
                ) from error
            for name, value in errors.items():
                self.check(f"attention: {name}", value, limit, env)

    def check(self, name: str, value: float, limit: float, env: BoundEnvironment) -> None:
        """Records the result of a check, and raises if its `value` is over its `limit`."""
        row = {
            "value": value if math.isfinite(value) else None,
            "limit": limit,
            "ok": value <= limit,
        }
        self.record(train_report.check, checks=self.result.get("checks", {}) | {name: row})
        require(name, value, limit, env.model.hardware.kernels)

    def compile(self, traces: dict[str, Callable[[], Any]]) -> dict[str, Any]:
        """Compiles what each function in `traces` returns, and returns the programs by name.

        XLA compiles in other threads while this one traces. All of them finish before any timing
        starts.
        """
        print(f"Compiling {len(traces)} programs, which can take minutes.", file=sys.stderr)
        start = time.perf_counter()
        seconds = dict.fromkeys(traces, 0.0)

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

    def time_step(self, algorithm: Algorithm, roll_out: Callable, update: Callable) -> None:
        """Checks and times a training step on random weights."""
        env = algorithm.environments[0]
        key = seeds.root(algorithm.config.seed)

        def once() -> tuple[dict[str, float], tuple]:
            params = random_model(algorithm.model.shapes.params)
            state = jax.block_until_ready(algorithm.init(key, params))
            start = algorithm.runner.clock()
            trials = jax.block_until_ready(roll_out(state.params, key, np.int32(1)))
            middle = algorithm.runner.clock()
            advantages = algorithm.advantages(trials)
            _, learned = jax.block_until_ready(update(state, trials, advantages, env.scalars))
            end = algorithm.runner.clock()
            times = {
                "rollout_seconds": middle - start,
                "update_seconds": end - middle,
                "seconds": end - start,
            }
            return times, jax.device_get((trials, learned))

        times, (trials, learned) = once()
        gap = float(learned["logprob_gap"])
        self.check("logprob_gap", gap, GAP_TOLERANCE[env.model.dtype], env)
        skipped = int(learned["skipped_updates"])
        if skipped:
            require("gradients that are not finite", skipped, 0, env.model.hardware.kernels)
        for _ in range(self.work.warm_steps):
            times, (trials, learned) = once()

        figures = times | _work_done(trials, learned)
        figures |= {"peak_bytes": out_of_memory.peak_bytes()}
        figures["lanes"] = env.sizes.training.lanes
        peak = limits.flops(self.device, env.model.dtype)
        figures["update_flops_per_second"] = figures["update_flops"] / figures["update_seconds"]
        figures["update_share_of_peak"] = figures["update_flops_per_second"] / peak.per_second
        self.record(train_report.step, step=figures, flops=peak._asdict())


def _reply_limits(mean_reply: int | None) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """Returns a `ReplyLimit` that gives each reply a log-normal limit, at which the mask ends it.

    If `mean_reply` is None, each reply keeps its usual limit.
    """

    def limit(key: jax.Array, usual: jax.Array) -> jax.Array:
        if mean_reply is None:
            return usual
        normal = jax.random.normal(jax.random.fold_in(key, 2**31))  # No token has that index.
        drawn = mean_reply * jnp.exp(_SPREAD * normal - _SPREAD**2 / 2)
        return jnp.clip(jnp.round(drawn).astype(jnp.int32), _SHORTEST, usual)

    return limit


def _work_done(trials: Trials, learned: dict[str, Any]) -> dict[str, Any]:
    """Returns counts of what a step has computed, together with the update's metrics, `learned`."""
    return {
        "trials": math.prod(trials.live.shape[:2]),
        "steps": int(trials.live.sum()),
        "prompt_tokens": int(trials.prompt_length.sum()),
        "reply_tokens": int(trials.reply_length.sum()),
        **{name: value.item() for name, value in learned.items()},
    }


def measure(folder: Path) -> None:
    """Runs the benchmark in `folder`.

    A `LamerError` or a lack of device memory is not raised, but recorded in `result.json`.
    """
    benchmark = Benchmark(folder, **json.loads((folder / "options.json").read_text()))
    try:
        benchmark.run()
    except LamerError as error:
        benchmark.record(None, error=str(error))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not exhausted(error):
            raise
        fix = "Free the device of other programs, or use fewer --layers or a smaller --model."
        benchmark.record(None, error=f"Out of device memory ({first_line(error)[:200]}). {fix}")


if __name__ == "__main__":
    cuda.preload_nvrtc_builtins()
    try:
        measure(Path.cwd())
    except KeyboardInterrupt:  # The parent process reports the interruption.
        sys.exit(130)
