"""One shopper's way through the shop."""

from envs_jax.host.webshop import pages, reward
from envs_jax.host.webshop.catalogue import Catalogue
from envs_jax.host.webshop.goals import Goal
from envs_jax.host.webshop.nouns import Tagger

_PER_PAGE = 10


def parse(action: str) -> tuple[str, str]:
    r"""The verb and the lower-cased argument: `(.+)\[(.+)\]` from the start, in linear time."""
    line = action.partition("\n")[0]
    closing = line.rfind("]")
    opening = line.rfind("[", 1, max(closing - 1, 0))
    return (line[:opening], line[opening + 1 : closing].lower()) if opening > 0 else ("", "")


class Session:
    def __init__(self, catalogue: Catalogue, nouns: Tagger, goal: Goal) -> None:
        self._catalogue, self._nouns, self.goal = catalogue, nouns, goal
        self._hits: list[int] = []
        self._number = 1  # of the page of results
        self._item: int | None = None
        self._chosen: dict[str, str] = {}
        self.page = pages.start(goal.text)

    def step(self, action: str) -> pages.Page:
        """An action that the page does not offer changes nothing. A search works on any page."""
        verb, argument = parse(action)
        if verb == "search" and not self.page.done:
            self._hits = self._catalogue.search(argument)
            self.page = self._results(1)
        elif verb == "click" and argument in self.page.clickables and argument != "search":
            self.page = self._click(argument)
        return self.page

    def _listed(self) -> list[int]:
        return self._hits[(self._number - 1) * _PER_PAGE : self._number * _PER_PAGE]

    def _results(self, number: int) -> pages.Page:
        self._number, self._item, self._chosen = number, None, {}
        products = [self._catalogue.product(hit) for hit in self._listed()]
        return pages.results(self.goal.text, number, len(self._hits), products)

    def _click(self, target: str) -> pages.Page:
        catalogue, goal = self._catalogue, self.goal.text
        if target == pages.BACK:
            return pages.start(goal)
        if self._item is None:
            if target in (pages.NEXT, pages.PREVIOUS):
                return self._results(self._number + (1 if target == pages.NEXT else -1))
            self._item = next(
                n for n in self._listed() if catalogue.product(n).asin.lower() == target
            )
            return pages.item(goal, catalogue.product(self._item))

        product = catalogue.product(self._item)
        if target == pages.PREVIOUS:
            on_item = pages.BUY in self.page.clickables
            return self._results(self._number) if on_item else pages.item(goal, product)
        if target in pages.DETAILS:
            return pages.detail(goal, product, target)
        if target == pages.BUY:
            price = catalogue.price(self._item)
            score = reward.score(self.goal, product, price, self._chosen.values(), self._nouns)
            return pages.receipt(product, self._chosen, score)
        name = next(name for name, values in reversed(product.options.items()) if target in values)
        self._chosen[name] = target
        return self.page
