"""The two ways to find a title's nouns, by which the reward tells a product's type."""

import functools
import importlib.util
import re
from collections.abc import Callable, Sequence
from typing import Any

from envs_jax.host.webshop.search import STOP_WORDS

Tagger = Callable[[str], Sequence[str]]
_MODEL = "en_core_web_sm"


def tagger(name: str) -> Tagger:
    """Returns the function that finds a title's nouns. `name` is `spacy` or `rule`."""
    if name == "rule":
        return _by_rule
    if name != "spacy":
        raise ValueError(f"Unknown noun tagger {name!r}. Choose spacy or rule.")
    for module, fix in (("spacy", "pip install spacy"), (_MODEL, f"spacy download {_MODEL}")):
        if importlib.util.find_spec(module) is None:
            raise ValueError(
                f"The noun tagger spacy needs {module}: run `{fix}`. Or choose the tagger named "
                "rule, which scores some purchases differently."
            )
    return _by_spacy


def _by_rule(title: str) -> list[str]:
    """Returns every word of two or more letters that is not a stop word."""
    return [word for word in re.findall("[a-z]{2,}", title.lower()) if word not in STOP_WORDS]


@functools.cache
def _pipeline() -> Any:
    """Loads spaCy's model, once in each process."""
    return importlib.import_module(_MODEL).load(exclude=["ner", "lemmatizer"])


@functools.lru_cache(2**16)
def _by_spacy(title: str) -> tuple[str, ...]:
    """Returns the words that spaCy tags as nouns or proper nouns, in lower case."""
    return tuple(t.text.lower() for t in _pipeline()(title) if t.pos_ in ("NOUN", "PROPN"))
