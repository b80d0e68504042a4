"""Times the tracing and compiling of a training step of SmolLM2, with 4 and with 30 layers."""

import jax

import lamer_jax
from lamer_jax.algorithm.build import assemble
from lamer_jax.training import ahead

_DEPTHS = (4, 30)


def main() -> None:
    """Prints the seconds for each depth, and their ratio. No compilation cache is used."""
    jax.config.update("jax_enable_compilation_cache", False)
    config = lamer_jax.load_config("signpost_smol", {"eval.every": None})
    totals = []
    for layers in _DEPTHS:
        jax.clear_caches()
        algorithm = assemble(config, layers=layers)
        ahead.compile_for_steps(algorithm, jax.random.key(0), step=0, last_step=1)
        tracing = algorithm.runner.seconds
        algorithm.runner.wait()
        totals.append(algorithm.runner.seconds)
        print(f"{layers} layers: {totals[-1]:.1f} s; tracing had ended after {tracing:.1f} s")
    print(f"ratio: {totals[-1] / totals[0]:.2f}")


if __name__ == "__main__":
    main()
