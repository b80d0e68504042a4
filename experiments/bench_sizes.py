"""Times a training step with the sizes that `auto` chooses, and with sizes that are set by hand.

Usage: python experiments/bench_sizes.py --config=PRESET [--rollout=LANESxROWSxTOKENS,...]
           [--microbatch=TOKENS,...] [--repeats=N] [--layers=N] [--config.KEY=VALUE ...]

  --rollout     The rollout sizes to try. For example, 32x8x24 stands for rollout.lanes 32,
                rollout.prefill_lanes 8 and rollout.prefill_tokens 24.
  --microbatch  The values of train.microbatch_tokens to try.
  --repeats     How often to time each size. The fastest time counts. The default is 3.
  --layers      Use only this many of the model's layers.

Without --rollout or --microbatch, the script tries half and twice each size that `auto` chooses.
Every program gets the same batch, and the programs are timed in turn. docs/performance.md
describes the method.
"""

import concurrent.futures
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import flags

from lamer_jax import Config, LamerError, build
from lamer_jax.algorithm import lowering
from lamer_jax.bench.short_model import write_first_layers
from lamer_jax.cli.options import given_config
from lamer_jax.cli.script import run_script
from lamer_jax.config.flags import parse_with_config
from lamer_jax.config.overrides import with_overrides
from lamer_jax.learn.microbatch import Microbatching
from lamer_jax.rollout.sizes import RolloutSizes


def main(args: list[str]) -> None:
    """Reads the flags, and compares the sizes that they give."""
    options = flags.FlagValues()
    flags.DEFINE_list("rollout", [], "", flag_values=options)
    flags.DEFINE_list("microbatch", [], "", flag_values=options)
    flags.DEFINE_integer("repeats", 3, "", lower_bound=1, flag_values=options)
    flags.DEFINE_integer("layers", None, "", lower_bound=1, flag_values=options)
    config = given_config(options, parse_with_config(args, options))
    with tempfile.TemporaryDirectory(prefix="lamer-bench-") as folder:
        if options.layers:
            write_first_layers(config.model.name, options.layers, Path(folder, "model"))
            config = with_overrides(config, {"model.name": str(Path(folder, "model"))})
        rollouts = [RolloutSizes(*_numbers(text, 3, "32x8x24")) for text in options.rollout]
        lengths = [_numbers(text, 1, "512")[0] for text in options.microbatch]
        compare(config, rollouts, lengths, options.repeats)


def compare(config: Config, rollouts: list[RolloutSizes], lengths: list[int], repeats: int) -> None:
    """Prints the seconds of each rollout and each update, and how `auto` compares with the best.

    `rollouts` and `lengths`, in tokens of a microbatch, are tried beside the sizes of `auto`. If
    both are empty, each size is halved and doubled instead.
    """
    algorithm = build(config)
    key = jax.random.key(config.seed)
    env = algorithm.environments[0]
    sizes = env.sizes
    state = algorithm.init(key, algorithm.init_params(key))
    by_hand = bool(rollouts or lengths)

    def play(candidate: RolloutSizes) -> Callable[[], Any]:
        program = env.rollouts.training.jitted
        return functools.partial(program, state.params, key, np.int32(1), sizes=candidate)

    if not by_hand:
        rollouts = _neighbours(sizes.training)
    rollouts = [sizes.training, *rollouts]
    _compile(lowering.rollout(env, sizes=candidate) for candidate in rollouts)
    rollout_calls = {candidate: play(candidate) for candidate in rollouts}
    rollout_seconds, trials = _times(rollout_calls, repeats)

    chosen = env.microbatching_for(trials)
    program = env.updates.update.jitted
    inputs = trials, algorithm.advantages(trials, env.name), env.scalars
    longest = (trials.prompt_length + trials.reply_length).max()
    if not by_hand:
        lengths = [chosen.tokens // 2, chosen.tokens * 2]
    updates = [chosen]
    updates += [Microbatching(sizes.padded(n), remat=False) for n in lengths if n >= longest]

    def learn(candidate: Microbatching) -> Callable[[], Any]:
        def once() -> Any:
            nonlocal state
            if candidate == chosen:  # Choosing is part of what `auto` costs.
                env.microbatching_for(trials)
            state, _ = program(state, *inputs, microbatching=candidate)
            return state

        return once

    _compile(program.trace(state, *inputs, microbatching=candidate) for candidate in updates)
    update_seconds, _ = _times({candidate: learn(candidate) for candidate in updates}, repeats)

    auto = rollout_seconds[sizes.training] + update_seconds[chosen]
    best = min(rollout_seconds.values()) + min(update_seconds.values())
    print(f"auto takes {auto:.3f} s, {auto / best:.2f} times the best sizes' {best:.3f} s")
    algorithm.close()


def _neighbours(sizes: RolloutSizes) -> list[RolloutSizes]:
    """Returns copies of `sizes`, each with one size halved or doubled."""
    return [
        sizes._replace(**{name: max(int(size * factor), 1)})
        for name, size in sizes._asdict().items()
        for factor in (0.5, 2)
    ]


def _numbers(text: str, count: int, example: str) -> list[int]:
    """Parses `count` positive integers that are joined by "x", as in `example`."""
    numbers = text.split("x")
    if len(numbers) != count or not all(n.isdecimal() and int(n) for n in numbers):
        raise LamerError(f"{text!r} is not a valid size. Write it like {example}.")
    return [int(n) for n in numbers]


def _compile(programs: Any) -> None:
    """Compiles traced programs in parallel, so that the timings need not wait for each in turn."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for future in [pool.submit(traced.lower().compile) for traced in programs]:
            future.result()


def _times(calls: dict[Any, Callable[[], Any]], repeats: int) -> tuple[dict[Any, float], Any]:
    """Prints and returns the least seconds of each call, and returns the last call's result.

    The first call is labelled as that of `auto`.
    """
    least = dict.fromkeys(calls, float("inf"))
    for _ in range(repeats):
        for sizes, call in calls.items():
            start = time.perf_counter()
            result = jax.block_until_ready(call())
            least[sizes] = min(least[sizes], time.perf_counter() - start)
    for number, (sizes, seconds) in enumerate(least.items()):
        label = " (auto)" if number == 0 else ""
        print(f"{seconds:9.3f} s  {sizes}{label}", flush=True)
    return least, result


if __name__ == "__main__":
    run_script(main, __doc__)
