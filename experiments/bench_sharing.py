"""Times an update of Qwen3.5's architecture with and without shared prefixes.

The model is small and has random weights. Its attention heads are as large as Qwen3.5's, so linear
attention works on chunks of the real length. The model plays MineSweeper with the paper's prompts
and SmolLM2's tokenizer.
"""

import dataclasses
import shutil
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import lamer_jax
from lamer_jax.algorithm.models import known_shapes
from lamer_jax.bench.random_folder import write_random_model
from lamer_jax.model.architecture import LinearShape
from lamer_jax.model.files import ModelFiles

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SETTINGS = {
    "env.name": "minesweeper",
    "env.reward": "shaped",
    "reply.mask": "legal",
    "reply.reasoning": False,
    "reply.max_tokens": 16,
    "reply.reflection_tokens": 32,
    "train.tasks": 1,
    "train.minibatch_trials": 4,
    "train.trials_per_task": 4,
}
_REPEATS = 2


def write_model(folder: Path) -> None:
    """Writes three layers of linear attention and one of full attention, 256 wide."""
    arch = dataclasses.replace(
        known_shapes()["Qwen/Qwen3.5-4B"],
        layers=4,
        width=256,
        mlp=896,
        heads=2,
        kv_heads=1,
        linear=LinearShape(key_heads=2, value_heads=4, key_size=128, value_size=128),
        vocab=49_152,
    )
    write_random_model(arch, folder)
    for path in ModelFiles.find(_TOKENIZER).folder.glob("tokenizer*.json"):
        shutil.copyfile(path, folder / path.name)


def main() -> None:
    """Prints the tokens and the seconds of both updates, and the ratio of the seconds."""
    key = jax.random.key(0)
    with tempfile.TemporaryDirectory(prefix="lamer-bench-") as name:
        write_model(Path(name, "model"))
        config = lamer_jax.load_config(None, _SETTINGS | {"model.name": str(Path(name, "model"))})
        algorithm = lamer_jax.build(config)
        state = algorithm.init(key)
    trials = algorithm.rollout(state.params, key, step=1)
    advantages = algorithm.advantages(trials)
    # With a first token of its own, no turn has a prefix in common with another.
    firsts = np.arange(trials.live.size).reshape(trials.live.shape)
    apart = trials._replace(tokens=trials.tokens.at[..., 0].set(firsts))
    batches = {"shared": trials, "not shared": apart}

    seconds: dict[str, list[float]] = {name: [] for name in batches}
    tokens = {}
    for _ in range(1 + _REPEATS):  # The first round compiles.
        for name, batch in batches.items():
            start = time.perf_counter()
            _, metrics = jax.block_until_ready(algorithm.update(state, batch, advantages))
            seconds[name].append(time.perf_counter() - start)
            tokens[name] = int(metrics["update_tokens"])
    fastest = {name: min(times[1:]) for name, times in seconds.items()}
    print(f"{int(trials.live.sum())} replies")
    for name in batches:
        print(f"{name}: {tokens[name]:,} tokens in {fastest[name]:.2f} s")
    print(f"ratio: {fastest['not shared'] / fastest['shared']:.2f}")


if __name__ == "__main__":
    main()
