"""Measures whether training on the mirror images of a MineSweeper board raises the score on it.

Usage: python experiments/mirror_images.py [SEEDS]

SEEDS is the number of seeds, which is 3 by default.

A family consists of a board and its mirrored and rotated images. A third of the families form
group A, and another third form group B. One board of each of these families is held out. One run
trains on the remaining boards of A, and another run on those of B. Both runs are scored on all
held-out boards, so each board gets one score with its images in training and one without.
"""

import sys
import tempfile
from typing import Any
from unittest import mock

import jax
import numpy as np

import lamer_jax
from envs_jax import Split, minesweeper, splits
from lamer_jax.evaluation.intervals import Outcomes, difference
from lamer_jax.tools.evaluate import evaluated

SIZE = 5
GROUPS: tuple[Split, Split] = ("validation", "test")  # the splits that stand for A and for B


def split_rule(trained_group: int) -> Any:
    """Returns an `in_split` under which that group's images are training boards."""
    cells = np.arange(SIZE * SIZE).reshape(SIZE, SIZE)
    images = [np.rot90(board, turns).ravel() for board in (cells, cells.T) for turns in range(4)]
    codes = splits.codes(np.stack(images))

    def in_split(layout: Any, split: Split) -> Any:
        hashes = (layout[..., None, :] * codes).sum(-1, dtype=np.uint32)
        family = hashes.min(-1, keepdims=True)
        group = (splits.mix(family) % 3)[..., 0]
        is_held_out = hashes[..., 0] == family[..., 0]  # the image with the lowest hash
        if split == "train":
            return (group == 2) | ((group == trained_group) & ~is_held_out)
        return (group == GROUPS.index(split)) & is_held_out

    return in_split


def scores(seed: int, trained_group: int) -> list[Outcomes]:
    """Trains one run, and returns its outcomes on the held-out boards of each group."""
    settings = {"seed": seed, "eval.every": None, "eval.tasks": 8192, "log.report": False}
    jax.clear_caches()
    with (
        mock.patch.object(minesweeper, "in_split", split_rule(trained_group)),
        tempfile.TemporaryDirectory() as workdir,
    ):
        config = lamer_jax.load_config("minesweeper_tiny", settings)
        lamer_jax.train(config, workdir, progress=False)
        outcomes = []
        for split in GROUPS:
            config = lamer_jax.load_config("minesweeper_tiny", settings | {"eval.split": split})
            _, evaluation = evaluated(config, workdir, step=None, progress=False)
            outcomes.append(evaluation.outcomes)
    return outcomes


def joined(*parts: Outcomes) -> Outcomes:
    """Returns the outcomes of disjoint sets of tasks as one, ordered by task."""
    tasks, trials, wins, _ = zip(*parts, strict=True)
    return Outcomes(*map(np.concatenate, (tasks, trials, wins))).merged()


def pass_rate(by_seed: list[Outcomes], k: int) -> float:
    """Returns the mean pass@k over seeds."""
    rates = [outcomes.wins[:, k - 1].sum() / outcomes.trials.sum() for outcomes in by_seed]
    return float(np.mean(rates))


def main(seeds: int) -> None:
    """Prints the held-out pass@1 and pass@3 with and without a board's images in training."""
    with_images, without = [], []
    for seed in range(seeds):
        a_after_a, b_after_a = scores(seed, trained_group=0)
        a_after_b, b_after_b = scores(seed, trained_group=1)
        with_images.append(joined(a_after_a, b_after_b))
        without.append(joined(a_after_b, b_after_a))
    print(f"{len(without[0].tasks)} boards, {seeds} seeds")
    for k in (1, 3):
        rate_with = 100 * pass_rate(with_images, k)
        rate_without = 100 * pass_rate(without, k)
        gap = difference(with_images, without, k)
        assert gap is not None, "The runs share fewer than two held-out boards."
        gain, low, high = (100 * share for share in gap)
        print(
            f"pass@{k}: {rate_with:.1f} with its images in training, and {rate_without:.1f} "
            f"without. The gain is {gain:+.1f} [{low:+.1f}, {high:+.1f}]."
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 3)
