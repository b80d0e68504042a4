"""The run in `0.2.0/mix`, which this script has recorded with that release.

The workdir was stopped at step 3. `0.2.0/mix.jsonl` has the metrics of the whole run.
"""

import shutil
from pathlib import Path

import lamer_jax

SETTINGS = {
    "train.mix": [
        {"name": "signs", "weight": {1: 2, 5: 1}},
        {"name": "small", "env.name": "minesweeper", "env.size": 3, "env.mines": 1},
    ],
    "train.mix.small.credit.gamma_traj": 0.9,
    "train.attention": "blockwise",
    **{"train.steps": 6, "train.tasks": 4, "train.minibatch_trials": 8},
    **{"model.scratch.width": 8, "model.scratch.heads": 2, "model.scratch.mlp": 8},
    **{"eval.every": 3, "eval.tasks": 16, "checkpoint.keep": 1, "log.trials": 1},
    **{"log.report": False, "log.tensorboard": False},
}

if __name__ == "__main__":
    with lamer_jax.Run(lamer_jax.load_config("signpost_tiny", SETTINGS), "whole") as run:
        run.train(3)
        shutil.copytree("whole", "mix", ignore=shutil.ignore_patterns(".lock"))
        for marker in Path("mix").rglob("commit_success.txt"):
            marker.write_text("")  # It names the folder that it was written to.
        run.train()
    shutil.move("whole/metrics.jsonl", "mix.jsonl")
    shutil.rmtree("whole")
