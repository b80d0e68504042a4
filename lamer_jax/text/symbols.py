"""Vocabularies that are made from a game's own texts."""

import dataclasses
import re
from collections.abc import Sequence

from lamer_jax.text.grammar import REMARK_TAG
from lamer_jax.text.rules import TrialRules
from lamer_jax.text.vocabulary import Vocabulary, symbolic
from lamer_jax.text.wording import Wording
from lamer_jax.text.writer import NUMERALS, around_rewards


def all_texts(own: Sequence[str], wording: Wording, rules: TrialRules) -> list[str]:
    """Returns a game's symbols, each fixed text of its prompts, and the remark's tags.

    For a model trained from scratch, each of these texts is one token.
    """
    texts = [*own, *rules.texts, f"<{REMARK_TAG}>", f"</{REMARK_TAG}>"]
    for name in vars(wording):
        count = rules.config.turns if name == "turn" else rules.config.attempts
        for variant in wording.variants(name, count):
            *before_rewards, last = around_rewards(name, variant)
            for before in before_rewards:
                texts += [before, f"{before}-", *NUMERALS]
            texts.append(last)
    return texts


def stand_in_vocabulary(texts: Sequence[str], rows: int) -> Vocabulary:
    """Returns a vocabulary for sizing programs without the model's tokenizer.

    It has a token for each word and character of `texts`, and is padded to `rows` entries.
    """
    text = "\n".join(texts)
    vocabulary = symbolic([*re.findall(r" ?[A-Za-z]+| \W", text), *text])
    unused = (b"",) * (rows - len(vocabulary.spellings))
    return dataclasses.replace(vocabulary, spellings=vocabulary.spellings + unused)
