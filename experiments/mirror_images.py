"""Measures whether training on the mirror images of a MineSweeper board raises its score.

usage: python experiments/mirror_images.py [SEEDS]

The boards fall into families of mirrored and turned images. A third of the families form the group
A and a third the group B, and one board of each such family is held out. One run trains on the
other boards of A, and another on those of B. Both are scored on all held-out boards, so each board
has a score with its images in training, and one without.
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
    images = [np.rot90(each, turns).ravel() for each in (cells, cells.T) for turns in range(4)]
    codes = splits.codes(np.stack(images))

    def in_split(layout: Any, split: Split) -> Any:
        hashes = (layout[..., None, :] * codes).sum(-1, dtype=np.uint32)
        family = hashes.min(-1, keepdims=True)
        group, is_held_out = (splits.mix(family) % 3)[..., 0], hashes[..., 0] == family[..., 0]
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
        lamer_jax.train(lamer_jax.load_config("minesweeper_tiny", settings), workdir, False)
        found = []
        for split in GROUPS:
            config = lamer_jax.load_config("minesweeper_tiny", settings | {"eval.split": split})
            found.append(evaluated(config, workdir, None, False)[1].outcomes)
    return found


def joined(*parts: Outcomes) -> Outcomes:
    fields = [np.concatenate(each) for each in zip(*parts, strict=True)]
    return Outcomes(*(field[np.argsort(fields[0])] for field in fields))


def main(seeds: int) -> None:
    with_images, without = [], []
    for seed in range(seeds):
        on_a, on_b = scores(seed, 0), scores(seed, 1)
        with_images.append(joined(on_a[0], on_b[1]))
        without.append(joined(on_b[0], on_a[1]))
    print(f"{len(without[0].tasks)} boards, {seeds} seeds")
    for k in (1, 3):
        sides = (with_images, without)
        rates = [np.mean([x.wins[:, k - 1].sum() / x.trials.sum() for x in side]) for side in sides]
        gain, low, high = (100 * x for x in difference(with_images, without, k) or ())
        print(
            f"pass@{k}: {100 * rates[0]:.1f} with its images in training, and {100 * rates[1]:.1f} "
            f"without. The gain is {gain:+.1f} [{low:+.1f}, {high:+.1f}]."
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
