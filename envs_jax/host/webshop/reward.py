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
    """Returns the score, from 0 to 1, of buying a product at `price` with the `chosen` options.

    The score is type × (attributes met + options met + price met) / (attributes + options + 1).
    """
    texts = [text.lower() for text in (bought.title, " ".join(bought.bullets), bought.description)]
    met = sum(
        _similar(wanted, bought.attributes) or any(wanted in text for text in texts)
        for wanted in goal.attributes
    )
    values = [_colour(value) for value in chosen]
    options = goal.options.items() if isinstance(goal.options, dict) else goal.options
    met += sum(_similar(_colour(wanted), values) for wanted in options)
    met += price <= goal.cap
    return (
        met / (len(goal.attributes) + len(options) + 1) * _type_match(goal.product, bought, nouns)
    )


@functools.lru_cache(2**14)
def _plain(text: str) -> str:
    """Returns `text` as the fuzzy comparison reads it: in lower case, and without punctuation."""
    return utils.default_process(text.translate(_LATIN_1))


def _similar(text: str, others: Collection[str]) -> bool:
    """Returns whether `text` is a fuzzy match for any of `others`."""
    return any(round(fuzz.token_set_ratio(_plain(text), _plain(other))) > 85 for other in others)


def _colour(option: str | tuple[str, str]) -> str:
    """Returns the first colour that is in `option`, or else the option as a string.

    A colour may be a part of a string, but must be a whole member of a (name, value) pair. So a
    chosen `228blue` becomes `blue`, and no longer resembles its own pair.
    """
    for colour in _COLOURS:
        if colour in option:
            return colour
    return str(option)


def _type_match(wanted: Product, bought: Product, nouns: Tagger) -> float:
    """Returns how well the bought product's type matches the wanted one's: 0, 0.1, 0.5 or 1."""
    wanted_nouns = nouns(wanted.title)
    if wanted_nouns:
        shared_nouns = set(wanted_nouns) & set(nouns(bought.title))
        title_match = len(shared_nouns) / len(wanted_nouns)
    else:
        title_match = 0.2
    if title_match == 0:
        return 0.0
    if title_match < 0.1:
        return 0.1
    shared_categories = _categories(wanted) & _categories(bought)
    if title_match > 0.2 or wanted.query == bought.query or len(shared_categories) >= 2:
        return 1.0
    return 0.5


def _categories(product: Product) -> set[str]:
    return {level.strip() for level in product.path.split(_LEVEL)}
