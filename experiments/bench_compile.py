"""Times the tracing and compiling of SmolLM2's rollout and update, with 4 and with 30 layers."""

import time

import jax

import lamer_jax
from lamer_jax.algorithm import lowering
from lamer_jax.algorithm.build import assemble

_DEPTHS = (4, 30)


def main() -> None:
    """Prints the seconds for each depth, and their ratio. No compilation cache is used."""
    jax.config.update("jax_enable_compilation_cache", False)
    config = lamer_jax.load_config("signpost_smol")
    totals = []
    for layers in _DEPTHS:
        jax.clear_caches()
        (env,) = assemble(config, layers=layers).environments
        start = time.perf_counter()
        programs = [lowering.rollout(env).lower(), lowering.update(env).lower()]
        tracing = time.perf_counter() - start
        for program in programs:
            program.compile()
        totals.append(time.perf_counter() - start)
        print(f"{layers} layers: {totals[-1]:.1f} s, of which {tracing:.1f} s are tracing")
    print(f"ratio: {totals[-1] / totals[0]:.2f}")


if __name__ == "__main__":
    main()
