"""A dataset whose answers are the parities of numbers, and a grader that can raise."""

import json

from lamer_jax import load_config


def strict(row, reply):
    return int(reply) == row["answer"]


def write(path, test=20, train=20, **fields):
    splits = ["test"] * test + ["train"] * train
    made = [{"question": f"Say {n}.", "answer": n % 2, "split": s} for n, s in enumerate(splits)]
    path.write_text("".join(json.dumps(row | fields) + "\n" for row in made))
    return path


def questions(folder, path, **changes):
    settings = {"model.name": folder, "env.data": path, "env.grader": strict, "trial.attempts": 1}
    return load_config(None, settings | changes)
