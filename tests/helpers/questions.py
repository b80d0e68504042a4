"""A dataset of multiple-choice questions, and a grader that gives feedback."""

import json
import random

GRADER = f"{__name__}:grade"


def grade(row, reply):
    if row.get("broken"):
        raise KeyError("solution")
    metrics = {"attempt": reply.attempt, "length": len(reply.whole)}
    metrics |= {"first": 1} if reply.attempt == 1 else {}
    return (
        0.25,
        reply == row["answer"],
        f"~{row['answer']}{reply.attempt}" + row.get("more", ""),
        metrics,
    )


def write(path, count=64, **fields):
    rng = random.Random(0)
    made = [
        {"id": f"q{n}", "question": f"{n}?", "answer": rng.choice("ABCD"), "choices": [*"ABCD"]}
        | {"kind": "odd" if n % 2 else "even"}
        | fields
        for n in range(count)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in made))
    return made
