"""A secret in a config is refused, so that it is never stored."""

import pytest

from lamer_jax import LamerError, load_config


@pytest.mark.parametrize(
    "settings",
    [
        {"env.args.token": "madeUpValue1"},
        {"env.args": {"judge": {"apiKey": "madeUpValue1"}}},
        {"env.args": {"storage_options": {"secret": "madeUpValue1"}}},
        {"env.args": {"headers": ["Bearer madeUpValue1"]}},
        {"env.args.url": "postgres://me:madeUpValue1@localhost/db"},
        {"eval.suites": [{"name": "other", "env.args": {"hf_token": "madeUpValue1"}}]},
    ],
)
def test_a_secret_is_refused_and_not_quoted(settings):
    with pytest.raises(LamerError, match="looks like a secret") as raised:
        load_config("text_tiny", {"env.entry": "a:B"} | settings)
    assert "madeUp" not in str(raised.value)


def test_a_games_words_are_no_secrets():
    arguments = {"token": "X", "eos_token": "<|im_end|>", "max_tokens": 5, "key": "answers"}
    assert load_config("text_tiny", {"env.entry": "a:B", "env.args": arguments})
