"""The default penalty for an invalid reply follows the reward of a win."""

import pytest

from lamer_jax import load_config
from lamer_jax.algorithm.build import assemble
from tests.helpers.text_envs import Letter


@pytest.mark.parametrize(
    ("prize", "given", "penalty"), [(1, None, 0.05), (10, None, 0.5), (10, 0.05, 0.05)]
)
def test_the_penalty_matches_a_win(small_folder, prize, given, penalty):
    settings = {"env.entry": Letter, "env.args.prize": prize, "model.name": small_folder}
    settings |= {} if given is None else {"credit.invalid_penalty": given}
    assert assemble(load_config(None, settings)).config.credit.invalid_penalty == penalty
