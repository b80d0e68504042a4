"""Vocabularies that are made from a game's own texts."""

import dataclasses
import re
import string

from lamer_jax.config import TrialConfig
from lamer_jax.text import game_dialogue
from lamer_jax.text.game import TextGame
from lamer_jax.text.grammar import REMARK_TAG
from lamer_jax.text.host_game import HostGame
from lamer_jax.text.prompt import fixed_texts
from lamer_jax.text.vocabulary import Vocabulary, symbolic


def symbolic_vocabulary(text: TextGame | HostGame, trial: TrialConfig) -> Vocabulary:
    """One token for each of the game's symbols, each fixed text, and each remark tag."""
    return symbolic(_all_texts(text, trial))


def stand_in_vocabulary(text: TextGame | HostGame, trial: TrialConfig, rows: int) -> Vocabulary:
    """For sizing programs without the model's tokenizer: a token for each word and character."""
    texts = "\n".join(_all_texts(text, trial))
    vocabulary = symbolic([*re.findall(r" ?[A-Za-z]+| \W", texts), *texts])
    unused = (b"",) * (rows - len(vocabulary.spellings))
    return dataclasses.replace(vocabulary, spellings=vocabulary.spellings + unused)


def _all_texts(text: TextGame | HostGame, trial: TrialConfig) -> list[str]:
    if isinstance(text, HostGame):
        own = text.symbols() if text.symbolic else [string.printable]
    else:
        own = game_dialogue.symbols(text)
    fixed = [one for each in fixed_texts(text.wording, trial).values() for one in each]
    return [*own, *fixed, f"<{REMARK_TAG}>", f"</{REMARK_TAG}>"]
