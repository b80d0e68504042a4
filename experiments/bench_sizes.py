"""Times a training step with the sizes that `auto` chooses, and with sizes that are set by hand.

usage: python experiments/bench_sizes.py --config=PRESET [--rollout=LANESxROWSxTOKENS,...]
           [--microbatch=TOKENS,...] [--repeats=N] [--layers=N] [--config.KEY=VALUE ...]

Without --rollout or --microbatch, each size is tried at half and at twice the chosen one. Every
program gets the same batch, and they are timed in turn. docs/performance.md gives the method.
"""

import concurrent.futures
import functools
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from absl import flags

from lamer_jax import Config, LamerError
from lamer_jax.bench.short_model import write_first_layers
from lamer_jax.cli.options import given_config
from lamer_jax.config.files import with_overrides
from lamer_jax.config.flags import parse_with_config
from lamer_jax.experiment.programs import Experiment
from lamer_jax.learn.microbatch import Microbatching
from lamer_jax.rollout.sizes import RolloutSizes


def main(args: list[str]) -> None:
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
    """Prints the seconds of each rollout and each update, and of `auto` over those of the best."""
    experiment = Experiment(config)
    sizes, by_hand = experiment.sizes, bool(rollouts or lengths)
    state = experiment.start_state(experiment.initial_model())

    def play(each: RolloutSizes) -> Callable[[], Any]:
        return functools.partial(experiment.train_rollout, state.model, 1, sizes=each)

    rollouts = [sizes.training, *(rollouts if by_hand else _neighbours(sizes.training))]
    _compile(experiment.train_rollout.trace(state.model, 1, sizes=each) for each in rollouts)
    rollout_seconds, trials = _times({each: play(each) for each in rollouts}, repeats)

    chosen = experiment.microbatch_for(trials)
    longest = (trials.prompt_length + trials.reply_length).max()
    lengths = lengths if by_hand else [chosen.tokens // 2, chosen.tokens * 2]
    updates = [chosen]
    updates += [Microbatching(sizes.padded(n), False) for n in lengths if n >= longest]

    def learn(each: Microbatching) -> Callable[[], Any]:
        def once() -> Any:
            nonlocal state
            if each == chosen:  # Choosing is part of what `auto` costs.
                experiment.microbatch_for(trials)
            state, *_ = experiment.learn(state, trials, 1, microbatching=each)
            return state

        return once

    _compile(experiment.learn.trace(state, trials, 1, microbatching=each) for each in updates)
    update_seconds, _ = _times({each: learn(each) for each in updates}, repeats)

    auto = rollout_seconds[sizes.training] + update_seconds[chosen]
    best = min(rollout_seconds.values()) + min(update_seconds.values())
    print(f"auto takes {auto:.3f} s, {auto / best:.2f} times the best sizes' {best:.3f} s")
    experiment.close()


def _neighbours(sizes: RolloutSizes) -> list[RolloutSizes]:
    return [
        sizes._replace(**{name: max(int(size * factor), 1)})
        for name, size in sizes._asdict().items()
        for factor in (0.5, 2)
    ]


def _numbers(text: str, count: int, example: str) -> list[int]:
    numbers = text.split("x")
    if len(numbers) != count or not all(n.isdecimal() and int(n) for n in numbers):
        raise LamerError(f"{text!r} is no size. Write it like {example}.")
    return [int(n) for n in numbers]


def _compile(programs: Any) -> None:
    """Compiles side by side, so that the timings need not wait for each in turn."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for future in [pool.submit(traced.lower().compile) for traced in programs]:
            future.result()


def _times(calls: dict[Any, Callable[[], Any]], repeats: int) -> tuple[dict[Any, float], Any]:
    """Prints and returns the least seconds of each call. Also returns the last call's result."""
    least = dict.fromkeys(calls, float("inf"))
    for _ in range(repeats):
        for sizes, call in calls.items():
            start = time.perf_counter()
            result = jax.block_until_ready(call())
            least[sizes] = min(least[sizes], time.perf_counter() - start)
    for number, (sizes, seconds) in enumerate(least.items()):
        print(f"{seconds:9.3f} s  {sizes}{'' if number else ' (auto)'}", flush=True)
    return least, result


if __name__ == "__main__":
    try:
        print(__doc__) if {"--help", "-h"} & set(sys.argv) else main(sys.argv[1:])
    except LamerError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
