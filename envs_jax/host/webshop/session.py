"""One shopper's way through the shop."""

from envs_jax.host.webshop import pages, reward
from envs_jax.host.webshop.catalogue import Catalogue
from envs_jax.host.webshop.goals import Goal
from envs_jax.host.webshop.nouns import Tagger

_PER_PAGE = 10


def parse(action: str) -> tuple[str, str]:
    r"""Returns an action's verb and its argument in lower case, or two empty strings.

    This matches `(.+)\[(.+)\]` from the start of the action, but in linear time.
    """
    line = action.partition("\n")[0]
    closing = line.rfind("]")
    opening = line.rfind("[", 1, max(closing - 1, 0))
    if opening <= 0:
        return "", ""
    return line[:opening], line[opening + 1 : closing].lower()


class Session:
    """One attempt at a goal: the current `page`, the search results and the chosen options."""

    def __init__(self, catalogue: Catalogue, nouns: Tagger, goal: Goal) -> None:
        self._catalogue = catalogue
        self._nouns = nouns
        self.goal = goal
        self._hits: list[int] = []
        self._number = 1  # of the page of results
        self._item: int | None = None  # the number of the product that is open
        self._chosen: dict[str, str] = {}
        self.page = pages.start(goal.text)

    def step(self, action: str) -> pages.Page:
        """Plays an action, and returns the page that follows.

        An action that the page does not offer changes nothing. A search works on any page until the
        purchase.
        """
        verb, argument = parse(action)
        if verb == "search" and not self.page.done:
            self._hits = self._catalogue.search(argument)
            self.page = self._results(1)
        elif verb == "click" and argument in self.page.clickables and argument != "search":
            self.page = self._click(argument)
        return self.page

    def _listed(self) -> list[int]:
        """Returns the numbers of the products on the current page of results."""
        return self._hits[(self._number - 1) * _PER_PAGE : self._number * _PER_PAGE]

    def _results(self, number: int) -> pages.Page:
        """Goes to page `number` of the results, which forgets the open product and its options."""
        self._number = number
        self._item = None
        self._chosen = {}
        products = [self._catalogue.product(hit) for hit in self._listed()]
        return pages.results(self.goal.text, number, len(self._hits), products)

    def _click(self, target: str) -> pages.Page:
        """Clicks `target`, which the current page offers, and returns the page that follows."""
        catalogue = self._catalogue
        goal = self.goal.text
        if target == pages.BACK:
            return pages.start(goal)
        if self._item is None:
            if target in (pages.NEXT, pages.PREVIOUS):
                return self._results(self._number + (1 if target == pages.NEXT else -1))
            matching = [n for n in self._listed() if catalogue.product(n).asin.lower() == target]
            self._item = matching[0]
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
        # If several options have this value, the last one gets it.
        names = [name for name, values in product.options.items() if target in values]
        self._chosen[names[-1]] = target
        return self.page
