"""The check of an environment's observations."""

import numpy as np
import pytest

from envs_jax.host import Observation
from envs_jax.host.serving import checked


@pytest.mark.parametrize("value", ["False", b"0", (False,), float("nan"), "".isdigit])
@pytest.mark.parametrize("field", ["won", "done"])
def test_what_only_looks_true_is_no_win(field, value):
    with pytest.raises(TypeError, match=f"{field} must be True or False"):
        checked(Observation("", **{field: value}))


def test_what_programs_usually_give_for_a_truth_is_taken():
    given = [np.True_, 1, 1.0, np.False_, 0, None, ""]
    assert [checked(Observation("", won=x)).won for x in given] == [True] * 3 + [False] * 4
