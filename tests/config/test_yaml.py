"""Aliases in YAML files, and the bounds on their size."""

import pytest

from lamer_jax import LamerError, load_config
from lamer_jax.config.files import load_by_method


def bomb(leaf, depth):
    doubled = (f"&a{i + 1} [{', '.join([f'*a{i}'] * 10)}]" for i in range(depth))
    return f"[&a0 [{leaf}], {', '.join(doubled)}]"


@pytest.mark.parametrize(
    "text",
    [
        f"env: {{args: {{x: {bomb('x', 9)}}}}}",
        f"env: {{args: {{x: {bomb('x' * 100_000, 5)}}}}}",
        f"env: {{args: '{{x: {bomb('x' * 100_000, 5)}}}'}}",
        f"? {bomb('x', 9)}\n: 1",
        "env: &a {args: *a}",
    ],
    ids=range(5),
)
def test_aliases_are_bounded_before_anything_uses_them(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(LamerError, match=r"too large|a key is a list"):
        load_config(tmp_path / "a.yaml")
    (tmp_path / "b.yaml").write_text(f"gigpo:\n  {text}".replace("\n:", "\n  :"))
    with pytest.raises(LamerError, match=r"too large|a key is a list"):
        load_by_method(str(tmp_path / "b.yaml"))


def test_an_alias_within_bounds_works(tmp_path):
    (tmp_path / "a.yaml").write_text("eval: {every: &n 7}\ncheckpoint: {every: *n}")
    assert load_config(tmp_path / "a.yaml").checkpoint.every == 7
