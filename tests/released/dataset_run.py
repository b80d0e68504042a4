"""The run in `0.2.0/`, which this script has recorded with that release, and its grader."""

import json
from pathlib import Path

import lamer_jax

SETTINGS = {"env.grader": "released.dataset_run:grade", "trial.attempts": 1, "train.tasks": 8}
SETTINGS |= {"model.scratch.layers": 1, "model.scratch.width": 8, "model.scratch.mlp": 8}
SETTINGS |= {"eval.tasks": 6, "log.trials": 6, "log.report": False, "log.tensorboard": False}


def grade(row, reply):
    return reply == str(row["answer"])


if __name__ == "__main__":
    rows = [{"id": f"q{n}", "question": f"Say {n % 9}.", "answer": n % 2} for n in range(54)]
    lines = (json.dumps(row | {"choices": [0, 1]}) + "\n" for row in rows)
    Path("questions.jsonl").write_text("".join(lines))
    settings = SETTINGS | {"env.data": "questions.jsonl", "train.steps": 1}
    lamer_jax.train(lamer_jax.load_config("text_tiny", settings), "workdir")
