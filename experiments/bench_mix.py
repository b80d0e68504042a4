"""Compares the time of the steps of `mix_tiny` with that of training its two games separately."""

import contextlib
import time

import lamer_jax

_ROUNDS = 10
_STEPS = {"mix_tiny": 25, "minesweeper_tiny": 10, "sokoban_tiny": 15}  # in a round
# Without learning, each run plays trials of the same lengths throughout.
_SETTINGS = {"optim.learning_rate": 0, "eval.every": None, "log.report": False}


def main() -> None:
    """Prints the seconds of the mix and of its games alone, for the start and for the steps.

    The three runs take turns, so that changes in the machine's speed affect them equally.
    """
    compiling = dict.fromkeys(_STEPS, 0.0)
    running = dict.fromkeys(_STEPS, 0.0)
    settings = _SETTINGS | {"cluster.compilation_cache": None}
    with contextlib.ExitStack() as stack:
        runs = {}
        for name in _STEPS:
            start = time.perf_counter()
            run = lamer_jax.Run(lamer_jax.load_config(name, settings), progress=False)
            runs[name] = stack.enter_context(run).train(2)
            compiling[name] = time.perf_counter() - start
        for _ in range(_ROUNDS):
            for name, steps in _STEPS.items():
                start = time.perf_counter()
                runs[name].train(steps)
                running[name] += time.perf_counter() - start
    for phase, seconds in (("start and compilation", compiling), ("steps", running)):
        mix, *games = seconds.values()
        apart = sum(games)
        print(f"{phase}: mix {mix:.1f} s, apart {apart:.1f} s, ratio {mix / apart:.2f}")


if __name__ == "__main__":
    main()
