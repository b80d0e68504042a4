"""Our side of a comparison: `lamer_jax.train`, as a user runs it.

It runs in its own process, in a folder with `config.yaml`. It writes `figures.json`, and
`work.json`, which holds the prompts and reply lengths that the peers have to repeat.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from envs_jax.minesweeper import MineSweeper
from lamer_jax.algorithm.build import assemble
from lamer_jax.config.loading import load_config
from lamer_jax.errors import LamerError
from lamer_jax.rollout.trials import Trials
from lamer_jax.runtime import out_of_memory
from lamer_jax.training.trainer import train

_KEPT = ("tokens", "prompt_length", "reply_length", "reflection", "before", "after")


def main() -> None:
    """Trains, and writes the figures and the work of each step."""
    config = load_config("config.yaml")
    seen = {}  # by step, as a run may repeat one with larger token limits

    def after_step(row: dict[str, Any], trials: Trials) -> None:
        seen[row["step"]] = time.time(), row, jax.device_get(trials.only(*_KEPT))

    train(config, "run", progress=False, callback=after_step)
    peak_bytes = out_of_memory.peak_bytes()

    # The clock has stopped, so the rest takes no part in the times or the peak memory.
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.name)
    work = [_replies(batch, tokenizer) for *_, batch in seen.values()]
    Path("work.json").write_text(json.dumps(work))
    with assemble(config, shape_only=True) as algorithm:
        trained = jax.tree.leaves(algorithm.model.shapes.params.trained())
    updates = config.train.trials // config.train.minibatch_trials
    steps = [
        {
            "end": end,
            "replies": int(batch.live.sum()),
            "prompt_tokens": int(batch.prompt_length.sum()),
            "reply_tokens": int(batch.reply_length.sum()),
            "updates": updates - int(row["train/skipped_updates"]),
            "compile_seconds": row["time/compile"],
        }
        for end, row, batch in seen.values()
    ]
    figures = {
        "steps": steps,
        "trained_weights": sum(weight.size for weight in trained),
        "devices": jax.device_count(),
        "peak_bytes": peak_bytes,
        "versions": {"jax": jax.__version__},
    }
    Path("figures.json").write_text(json.dumps(figures))


def _replies(batch: Trials, tokenizer: Any) -> list[list[dict[str, Any]]]:
    """Returns each trial's replies, in order.

    A reply has the ids of its `prompt`, its `length`, and whether it is a `reflection`. All but
    the first also have a `message`: the ids that would precede it in one growing conversation.
    """
    trials = []
    for index in np.ndindex(batch.live.shape[:2]):
        trial = jax.tree.map(lambda field, index=index: field[index], batch)
        replies = []
        for step in np.flatnonzero(trial.live):
            prompt = trial.tokens[step, : trial.prompt_length[step]].tolist()
            reflection = bool(trial.reflection[step])
            length = int(trial.reply_length[step])
            reply = {"prompt": prompt, "length": length, "reflection": reflection}
            if step:
                board = trial.after[step - 1] if reflection else trial.before[step]
                reply["message"] = _message(board, prompt, tokenizer)
            replies.append(reply)
        trials.append(replies)
    return trials


def _message(board: np.ndarray, prompt: list[int], tokenizer: Any) -> list[int]:
    """Returns the ids of a user's message with the board, and the request that ends `prompt`."""
    marker = "\N{OBJECT REPLACEMENT CHARACTER}"
    chat = [{"role": role, "content": marker} for role in ("user", "assistant", "user")]
    *_, before, after = tokenizer.apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True, enable_thinking=False
    ).split(marker)
    marks = np.array(list(MineSweeper.marks))[board]
    lines = [f"Row {number}: {' '.join(row)}" for number, row in enumerate(marks, 1)]
    lines.append(tokenizer.decode(prompt).removesuffix(after).splitlines()[-1])
    return tokenizer.encode(before + "\n".join(lines) + after, add_special_tokens=False)


if __name__ == "__main__":
    try:
        main()
    except LamerError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:  # The parent process reports the interruption.
        sys.exit(130)
