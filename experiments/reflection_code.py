"""Prints which reflection a trained agent writes after each clue of a probe.

Usage: python experiments/reflection_code.py WORKDIR

WORKDIR is the folder of a trained run, such as runs/signpost_reflect.
"""

import collections
import sys

import jax
import numpy as np

import lamer_jax


def main(workdir: str) -> None:
    """Prints a Markdown table with the most frequent remarks after each attempt that has looked."""
    with lamer_jax.Run.load(workdir) as run:
        algorithm = run.algorithm
        key = jax.random.key(run.config.seed)
        trials = algorithm.rollout(run.state.params, key, split="test")
        reflections = np.asarray(trials.reflection)
        prompts = algorithm.prompts(trials)[reflections]
        replies = algorithm.replies(trials)[reflections]

    remarks: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
    for prompt, reply in zip(prompts, replies, strict=True):
        attempt = prompt.partition("\nnow:")[2].partition("\n")[0].strip()
        if "=" in attempt:  # The symbol of a clue starts with it.
            remarks[attempt][reply.removeprefix("<remark>").removesuffix("</remark>").strip()] += 1

    print("| the attempt | reflections | the most frequent remarks |\n|---|---|---|")
    for attempt, counts in sorted(remarks.items()):
        shares = []
        for text, count in counts.most_common(2):
            shown = f"`{text}`" if text else "empty"
            shares.append(f"{shown} {count / counts.total():.0%}")
        print(f"| `{attempt}` | {counts.total()} | {', '.join(shares)} |")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
