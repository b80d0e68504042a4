"""Which tasks an evaluation meets, and how often."""

import collections
import itertools

import jax
import numpy as np

from lamer_jax import load_config
from lamer_jax.algorithm.environments import open_members, playable


def test_every_level_of_a_file_is_evaluated_equally_often(tmp_path):
    rows = (
        "#" + "".join("@$."[p.index(i)] if i in p else " " for i in range(12)) + "#"
        for p in itertools.combinations(range(12), 3)
    )
    (tmp_path / "a.xsb").write_text("\n".join(f"{'#' * 14}\n{row}\n{'#' * 14}\n" for row in rows))
    settings = {"env.levels": tmp_path / "a.xsb", "eval.split": "all", "eval.tasks": 500}
    member = playable(open_members(load_config("sokoban_tiny", settings))[0])
    key = member.tasks.eval_keys(np.arange(member.config.eval.tasks))
    game = member.game.game
    boards = np.asarray(jax.vmap(lambda k: game.observe(game.reset(k, "all")))(key))
    assert set(collections.Counter(board.tobytes() for board in boards).values()) == {2}
    assert len(boards) == 440
