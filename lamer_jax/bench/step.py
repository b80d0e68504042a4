"""Times one training step, for `experiments/bench_train.py`, which calls this in a process apart.

The folder holds `config.yaml` and `options.json`. It gets `ours.json`, the figures, and
`steps.npz`, the prompts and replies that the baseline is to play too.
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

from lamer_jax.bench.limits import matmul_rate
from lamer_jax.bench.step_report import quickest
from lamer_jax.config.loading import load_config
from lamer_jax.distributed import cuda
from lamer_jax.errors import LamerError
from lamer_jax.experiment import out_of_memory
from lamer_jax.experiment.programs import Experiment
from lamer_jax.rollout import metrics
from lamer_jax.rollout.loop import Probe
from lamer_jax.rollout.trials import Trials
from lamer_jax.text.dialogue import Dialogue

_SPREAD = 0.8  # of the logarithm of a reply's length: nine in ten lie within a factor of 3.7
_SHORTEST = 32  # room for any action


class _Stopwatch:
    """Adds up the time between the marks of a compiled rollout."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self.last = time.perf_counter()

    def mark(self, phase: str, numbers: jax.Array) -> jax.Array:
        def note(numbers: jax.Array) -> jax.Array:
            now = time.perf_counter()
            self.seconds[phase] += now - self.last
            self.last = now
            return numbers

        return io_callback(note, jax.ShapeDtypeStruct(numbers.shape, numbers.dtype), numbers)


def reply_limits(mean_reply: int | None) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """With `mean_reply` each reply gets a log-normal limit, at which the mask ends it."""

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
    config = load_config(folder / "config.yaml", {"method": method})
    experiment = Experiment(config, jax.devices()[:1])
    model, watch = experiment.abstract_state().model, _Stopwatch()

    start = time.perf_counter()
    probe = Probe(reply_limits(mean_reply), watch.mark)
    lowered = experiment.train_rollout.trace(model, 1, probe=probe).lower()
    roll_out, learn = lowered.compile(), experiment.traced("update")[0].lower().compile()
    compiling, seed = time.perf_counter() - start, experiment.train_rollout.given

    def time_step(trace: str | None) -> tuple[dict[str, float], tuple]:
        state = jax.block_until_ready(experiment.start_state(experiment.initial_model()))
        rate = matmul_rate(experiment.dtype)
        watch.seconds.clear()
        with jax.profiler.trace(trace) if trace else contextlib.nullcontext():
            start = watch.last = time.perf_counter()
            trials = jax.block_until_ready(roll_out(seed, state.model, 1))
            middle = time.perf_counter()
            results = jax.block_until_ready(learn(experiment.scalars, state, trials, 1))[1:]
            end = time.perf_counter()
        return {
            "matmul_rate": rate,
            "seconds": end - start,
            "prefill_seconds": watch.seconds["prefill"],
            "decode_seconds": watch.seconds["decode"],
            "update_seconds": end - middle,
        }, jax.device_get((trials, *results))

    runs = []
    for _ in range(repeats):
        times, (trials, learned, advantage) = time_step(None)
        runs.append(times)
    peak = out_of_memory.peak_bytes()
    if profile:
        time_step(profile)

    write_steps(folder / "steps.npz", trials, advantage, experiment.dialogue)
    figures = {"repeats": repeats, "compile_seconds": compiling, "peak_bytes": peak}
    return quickest(runs) | figures | work_done(experiment, trials, learned)


def work_done(experiment: Experiment, trials: Trials, learned: dict[str, Any]) -> dict[str, Any]:
    """What a step has computed, from its results on the host."""
    sums = metrics.totals(trials, experiment.training.trial.attempts)
    return {
        "platform": experiment.hardware.platform,
        "dtype": experiment.dtype,
        "trials": experiment.training.train.trials,
        "episodes": int((trials.attempt.max(-1) + 1).sum()),
        "steps": int(trials.live.sum()),
        "prompt_tokens": int(sums["prompt_tokens"]),
        "reply_tokens": int(sums["reply_tokens"]),
        "reply_spread": float(trials.reply_length[trials.live].std()),
        "rollout_tokens": int(metrics.rollout_tokens(sums)),
        "microbatch_tokens": experiment.sizes.longest_microbatch.tokens,
        "remat": experiment.sizes.longest_microbatch.remat,
        "useful_lanes": sums["reply_tokens"] / sums["lane_passes"],
        **{name: value.item() for name, value in learned.items()},
    }


def write_steps(path: Path, trials: Trials, advantage: np.ndarray, dialogue: Dialogue) -> None:
    """Arrays are [trials, steps, ...]. A reply token's `mask` is its row of `masks`.

    A row is packed bits, and ends with the last token that has a spelling.
    """
    spelled = 1 + max(i for i, spelling in enumerate(dialogue.vocabulary.spellings) if spelling)
    steps = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), trials)
    allowed = jax.jit(jax.vmap(lambda *x: dialogue.grammar.allowed(*x)[:spelled], (0, None, 0)))
    mask, rows = np.zeros(steps.log_probs.shape, np.int32), dict[bytes, int]()
    for at in zip(*np.nonzero(steps.live), strict=True):
        remaining = steps.limit[at] - np.arange(mask.shape[-1])
        each = np.asarray(allowed(steps.grammar_states[at], steps.legal[at], remaining))
        for index, bits in enumerate(np.packbits(each[: steps.reply_length[at]], axis=-1)):
            mask[at][index] = rows.setdefault(bits.tobytes(), len(rows))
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


if __name__ == "__main__":
    cuda.preload_nvrtc_builtins()
    work = Path(sys.argv[1])
    try:
        figures = measure(work, **json.loads((work / "options.json").read_bytes()))
    except LamerError as error:
        sys.exit(f"error: {error}")
    (work / "ours.json").write_text(json.dumps(figures))
