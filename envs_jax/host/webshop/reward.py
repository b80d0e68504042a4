"""The score of a purchase, from 0 to 1, with all the quirks of the original."""

import functools
import re
from collections.abc import Collection, Iterable

from rapidfuzz import fuzz, utils

from envs_jax.host.webshop.files import Product
from envs_jax.host.webshop.goals import Goal
from envs_jax.host.webshop.nouns import Tagger

_COLOURS = re.findall(
    r"\w+",
    """alabaster apricot aqua ash asphalt azure banana beige black blue blush bordeaux bronze brown
    burgundy camel camo caramel champagne charcoal cheetah chestnut chocolate christmas coffee
    cognac copper coral cranberry cream crystal dark denim eggplant elephant espresso fuchsia gold
    granite grape graphite grass gray green grey heather indigo ivory ivy khaki lavender lemon
    leopard light lilac lime magenta maroon mauve merlot midnight mint mocha multicolor mushroom
    mustard natural navy nude olive orange peach pewter pink plum purple rainbow red rose royal rust
    sand sapphire seashell silver skull slate steel stone stonewash sunflower tan taupe teal tiger
    turquoise violet walnut wheat white wine yellow""",
)
_LATIN_1 = dict.fromkeys(range(0x80, 0x100))
_LEVEL = "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}"


def score(goal: Goal, bought: Product, price: float, chosen: Iterable[str], nouns: Tagger) -> float:
    """type × (attributes met + options met + price met) / (attributes + options + 1)."""
    texts = [text.lower() for text in (bought.title, " ".join(bought.bullets), bought.description)]
    met = sum(
        _similar(wanted, bought.attributes) or any(wanted in text for text in texts)
        for wanted in goal.attributes
    )
    values = [_colour(value) for value in chosen]
    options = goal.options.items() if isinstance(goal.options, dict) else goal.options
    met += sum(_similar(_colour(wanted), values) for wanted in options)
    met += price <= goal.cap
    return met / (len(goal.attributes) + len(options) + 1) * _type(goal.product, bought, nouns)


@functools.lru_cache(2**14)
def _plain(text: str) -> str:
    return utils.default_process(text.translate(_LATIN_1))


def _similar(text: str, others: Collection[str]) -> bool:
    return any(round(fuzz.token_set_ratio(_plain(text), _plain(other))) > 85 for other in others)


def _colour(option: str | tuple[str, str]) -> str:
    """The first colour *in* it: a part of a string, but a whole member of a (name, value) pair.

    So a chosen `228blue` becomes `blue`, and no longer resembles its own pair.
    """
    return next((colour for colour in _COLOURS if colour in option), str(option))


def _type(wanted: Product, bought: Product, nouns: Tagger) -> float:
    asked = nouns(wanted.title)
    title = len(set(asked) & set(nouns(bought.title))) / len(asked) if asked else 0.2
    if title < 0.1:
        return 0.1 if title else 0.0
    a, b = ({level.strip() for level in p.path.split(_LEVEL)} for p in (wanted, bought))
    return 1.0 if title > 0.2 or wanted.query == bought.query or len(a & b) >= 2 else 0.5
