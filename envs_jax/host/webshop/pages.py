"""What each page of the shop shows."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from envs_jax.host.webshop.files import Product

BACK, PREVIOUS, NEXT, BUY = "back to search", "< prev", "next >", "buy now"
DETAILS = ("description", "features", "reviews")
# Fields that are the same on every page of their kind.
CHROME = {"Back to Search", "< Prev", "Next >", "Rating: N.A.", *map(str.title, DETAILS)}
_HTML_SAFE = {ord(char): f"\\u{ord(char):04x}" for char in "<>&'"}


class Page(NamedTuple):
    """A page of the shop, with the texts that the agent sees and those that it can click."""

    fields: tuple[str, ...]
    clickables: tuple[str, ...]
    search_bar: bool = False
    done: bool = False
    score: float = 0.0  # of the purchase, once done
    header: int = 0  # how many fields there are up to the goal's text, with it

    @property
    def text(self) -> str:
        """The page's text, as the text mode of the original WebShop shows it."""
        return " [SEP] ".join(self.fields)


def _inner(goal: str, fields: Iterable[str], clickables: Iterable[str]) -> Page:
    """Returns a page with `fields` below the goal and the button that leads back to the search."""
    shown = tuple(field.strip() for field in ("Instruction:", goal, "Back to Search", *fields))
    return Page(shown, tuple(dict.fromkeys((BACK, *clickables))), header=2)


def _price_label(product: Product) -> str:
    """Returns the product's price, or range of prices, as the pages show it."""
    return " to ".join(f"${price}" for price in product.prices)


def start(goal: str) -> Page:
    """Returns the first page, which shows the goal's text and the search bar."""
    fields = "WebShop", "Instruction:", goal.strip(), "Search"
    return Page(fields, ("search",), search_bar=True, header=3)


def results(goal: str, number: int, hits: int, products: Sequence[Product]) -> Page:
    """Returns page `number`, from 1, which lists `products` out of `hits` results in all."""
    buttons = ["< Prev", "Next >"] if number > 1 else ["Next >"]
    fields = [f"Page {number} (Total results: {hits})", *buttons]
    clickables = list(buttons)
    for product in products:
        fields.extend(filter(None, (product.asin, product.title, _price_label(product))))
        clickables.append(product.asin)
    return _inner(goal, fields, map(str.lower, clickables))


def item(goal: str, product: Product) -> Page:
    """Returns a product's page, on which the shopper chooses options and buys."""
    options = [field for name, values in product.options.items() for field in (name, *values)]
    facts = [product.title, f"Price: {_price_label(product)}", "Rating: N.A."]
    fields = ["< Prev", *options, *facts, "Description", "Features", "Reviews", "Buy Now"]
    values = [value for values in product.options.values() for value in values]
    return _inner(goal, filter(None, fields), [PREVIOUS, *DETAILS, BUY, *values])


def detail(goal: str, product: Product, which: str) -> Page:
    """Returns a product's description, features or reviews. `which` is one of `DETAILS`."""
    description = [product.description] if product.description else []
    fields = {"description": description, "features": product.bullets, "reviews": []}[which]
    return _inner(goal, ["< Prev", *fields], [PREVIOUS])


def receipt(product: Product, chosen: Mapping[str, str], score: float) -> Page:
    """Returns the page that follows a purchase with the `chosen` options.

    It has the original's wording to the letter, because agents that were trained on it expect it.
    """
    options = json.dumps(chosen, sort_keys=True).translate(_HTML_SAFE)
    fields = (
        *("Thank you for shopping with us!", "Your code:", "None"),
        *("(Paste it in your MTurk interface.)", "Purchased", "asin", product.asin),
        *("options", options, "attrs", "None", "category", "None", "query", "None"),
        *("product category", "None", "Target", "asin", "options", "attrs", "price upper"),
        *("instuction text", "category", "product category", "query", "Goal", "None", "Reward"),
        *("Your score (min 0.0, max 1.0)", str(score), "Reward Details", "None"),
    )
    return Page(fields, (), done=True, score=score)
