"""Vocabularies that are made from a game's own texts."""

import dataclasses
import re
from collections.abc import Sequence

from lamer_jax.config import TrialConfig
from lamer_jax.text.game import Wording
from lamer_jax.text.grammar import REMARK_TAG
from lamer_jax.text.prompt import fixed_texts
from lamer_jax.text.vocabulary import Vocabulary, symbolic


def all_texts(own: Sequence[str], wording: Wording, trial: TrialConfig) -> list[str]:
    """A game's symbols, each fixed text, and the remark's tags. From scratch, each is a token."""
    fixed = [one for each in fixed_texts(wording, trial).values() for one in each]
    return [*own, *fixed, f"<{REMARK_TAG}>", f"</{REMARK_TAG}>"]


def stand_in_vocabulary(texts: Sequence[str], rows: int) -> Vocabulary:
    """For sizing programs without the model's tokenizer: a token for each word and character."""
    text = "\n".join(texts)
    vocabulary = symbolic([*re.findall(r" ?[A-Za-z]+| \W", text), *text])
    unused = (b"",) * (rows - len(vocabulary.spellings))
    return dataclasses.replace(vocabulary, spellings=vocabulary.spellings + unused)
