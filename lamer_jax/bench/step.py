"""Times one training step. `experiments/bench_train.py` runs this module in its own process.

The argument is a folder with `config.yaml` and `options.json`. This module adds `ours.json`, the
figures, and `steps.npz`, the prompts and replies that the baseline has to play too.
"""

import collections
import contextlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from lamer_jax.algorithm import lowering
from lamer_jax.algorithm.bound import BoundEnvironment
from lamer_jax.algorithm.build import assemble
from lamer_jax.algorithm.core import Algorithm
from lamer_jax.bench.limits import matmul_rate
from lamer_jax.bench.step_report import quickest
from lamer_jax.config.loading import load_config
from lamer_jax.distributed import cuda
from lamer_jax.errors import LamerError
from lamer_jax.learn.update import TrainState
from lamer_jax.rollout import metrics
from lamer_jax.rollout.loop import Probe
from lamer_jax.rollout.trials import Trials
from lamer_jax.runtime import out_of_memory
from lamer_jax.tasks import seeds
from lamer_jax.text.dialogue import Dialogue

# The standard deviation of a reply's log length. Nine replies in ten lie within a factor of 3.7.
_SPREAD = 0.8
_SHORTEST = 32  # tokens, which leave room for any action


class _Stopwatch:
    """Adds up the time between the marks of a compiled rollout."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self.last = time.perf_counter()

    def mark(self, phase: str, numbers: jax.Array) -> jax.Array:
        """Returns `numbers` via a callback that adds the time since the last mark to `phase`."""

        def note(numbers: jax.Array) -> jax.Array:
            now = time.perf_counter()
            self.seconds[phase] += now - self.last
            self.last = now
            return numbers

        return io_callback(note, jax.ShapeDtypeStruct(numbers.shape, numbers.dtype), numbers)


def reply_limits(mean_reply: int | None) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """Returns a `Probe.limit` that gives each reply a log-normal limit, at which the mask ends it.

    If `mean_reply` is None, each reply keeps its usual limit.
    """

    def limit(key: jax.Array, usual: jax.Array) -> jax.Array:
        if mean_reply is None:
            return usual
        normal = jax.random.normal(jax.random.fold_in(key, 2**31))  # No token has that index.
        drawn = mean_reply * jnp.exp(_SPREAD * normal - _SPREAD**2 / 2)
        return jnp.clip(jnp.round(drawn).astype(jnp.int32), _SHORTEST, usual)

    return limit


def measure(
    folder: Path, mean_reply: int | None, repeats: int, profile: str | None, method: str
) -> dict[str, Any]:
    """Times a training step `repeats` times, and returns the figures of the fastest.

    It also writes `steps.npz` to `folder`. If `profile` names a folder, one more step is traced
    into it.
    """
    config = load_config(folder / "config.yaml", {"method": method})
    algorithm = assemble(config, jax.devices()[:1])
    env = algorithm.environments[0]
    watch = _Stopwatch()
    key = seeds.root(config.seed)

    start = time.perf_counter()
    probe = Probe(reply_limits(mean_reply), watch.mark)
    roll_out = lowering.rollout(env, probe=probe).lower().compile()
    update = lowering.update(env).lower().compile()
    compile_seconds = time.perf_counter() - start

    def time_step(trace: str | None) -> tuple[dict[str, float], tuple]:
        state = jax.block_until_ready(algorithm.init(key, algorithm.init_params(key)))
        compiled_before = algorithm.runner.seconds
        rate = matmul_rate(env.model.dtype)
        watch.seconds.clear()
        with jax.profiler.trace(trace) if trace else contextlib.nullcontext():
            start = watch.last = time.perf_counter()
            trials = jax.block_until_ready(roll_out(state.params, key, np.int32(1)))
            middle = time.perf_counter()
            results = learn(algorithm, update, state, trials)
            # Any compilation during the step is left out of its time.
            end = time.perf_counter() - (algorithm.runner.seconds - compiled_before)
        times = {
            "matmul_rate": rate,
            "seconds": end - start,
            "prefill_seconds": watch.seconds["prefill"],
            "decode_seconds": watch.seconds["decode"],
            "update_seconds": end - middle,
        }
        return times, jax.device_get((trials, *results))

    runs = []
    for _ in range(repeats):
        times, (trials, learned, advantage) = time_step(None)
        runs.append(times)
    peak = out_of_memory.peak_bytes()
    if profile:
        time_step(profile)

    write_steps(folder / "steps.npz", trials, advantage, env.dialogue)
    figures = {"repeats": repeats, "compile_seconds": compile_seconds, "peak_bytes": peak}
    return quickest(runs) | figures | work_done(env, trials, learned)


def learn(
    algorithm: Algorithm, update: Callable, state: TrainState, trials: Trials
) -> tuple[dict[str, jax.Array], jax.Array]:
    """Runs the advantages and a compiled `lowering.update`, and returns metrics and advantages."""
    advantages = algorithm.advantages(trials)
    _, metrics = update(state, trials, advantages, algorithm.environments[0].scalars)
    return jax.block_until_ready((metrics, advantages))


def work_done(env: BoundEnvironment, trials: Trials, learned: dict[str, Any]) -> dict[str, Any]:
    """Returns counts of what a step has computed, together with the update's metrics, `learned`.

    `trials` and `learned` must be on the host.
    """
    sums = metrics.totals(trials, env.config.for_training().trial.attempts)
    return {
        "platform": env.model.hardware.platform,
        "dtype": env.model.dtype,
        "trials": env.config.for_training().train.trials,
        "episodes": int((trials.attempt.max(-1) + 1).sum()),
        "steps": int(trials.live.sum()),
        "prompt_tokens": int(sums["prompt_tokens"]),
        "reply_tokens": int(sums["reply_tokens"]),
        "reply_spread": float(trials.reply_length[trials.live].std()),
        "rollout_tokens": int(metrics.rollout_tokens(sums)),
        "microbatch_tokens": env.sizes.longest_microbatch.tokens,
        "remat": env.sizes.longest_microbatch.remat,
        "useful_lanes": sums["reply_tokens"] / sums["lane_passes"],
        **{name: value.item() for name, value in learned.items()},
    }


def write_steps(path: Path, trials: Trials, advantage: np.ndarray, dialogue: Dialogue) -> None:
    """Saves the prompts, replies, advantages and masks of a step for the baseline.

    `advantage` is float[tasks, trials, steps]. The saved arrays are [tasks * trials, steps, ...],
    except for `masks`, which holds each distinct mask as a row of packed bits. A row ends with the
    last token that has a spelling. For each reply token, `mask` gives its row of `masks`.
    """
    spellings = dialogue.vocabulary.spellings
    row_length = 1 + max(token for token, spelling in enumerate(spellings) if spelling)
    steps = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), trials)
    allowed = jax.jit(jax.vmap(lambda *x: dialogue.grammar.allowed(*x)[:row_length], (0, None, 0)))
    mask = np.zeros(steps.log_probs.shape, np.int32)
    rows: dict[bytes, int] = {}  # the row number of each distinct mask
    for step in zip(*np.nonzero(steps.live), strict=True):
        remaining = steps.limit[step] - np.arange(mask.shape[-1])
        token_masks = np.asarray(allowed(steps.grammar_states[step], steps.legal[step], remaining))
        packed = np.packbits(token_masks[: steps.reply_length[step]], axis=-1)
        for index, bits in enumerate(packed):
            mask[step][index] = rows.setdefault(bits.tobytes(), len(rows))
    np.savez(
        path,
        tokens=steps.tokens,
        prompt_length=steps.prompt_length,
        reply_length=steps.reply_length,
        log_probs=steps.log_probs,
        advantage=advantage.reshape(steps.live.shape),
        mask=mask,
        masks=np.array([np.frombuffer(row, np.uint8) for row in rows]),
    )


def _main(folder: Path) -> None:
    options = json.loads((folder / "options.json").read_bytes())
    try:
        figures = measure(folder, **options)
    except LamerError as error:
        sys.exit(f"error: {error}")
    (folder / "ours.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    cuda.preload_nvrtc_builtins()
    _main(Path(sys.argv[1]))
