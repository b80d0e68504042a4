"""The shop as a text environment, with the paper's rewards and wording of pages."""

import operator
import os
import re
from pathlib import Path
from typing import Any, Literal

import numpy as np

from envs_jax.host.protocol import ANY_TEXT, Observation, TextEnv
from envs_jax.host.webshop import files, index, pages
from envs_jax.host.webshop.catalogue import Catalogue
from envs_jax.host.webshop.goals import Goal
from envs_jax.host.webshop.nouns import tagger
from envs_jax.host.webshop.pages import Page
from envs_jax.host.webshop.session import Session
from envs_jax.splits import Split, buckets

_WIN = 10.0
_SUMMARY_FIELDS = 15
_MAX_SYMBOLIC_GOALS = 2**14
_SEARCH = f"search[{ANY_TEXT}]"


class WebShop(TextEnv):
    """A text environment in which the agent searches a shop and buys a product to meet a goal.

    Bad arguments and files raise a `ValueError` that names the cause and the fix.
    """

    rules = (
        "You are shopping in a web shop. Buy a product that has all that the task asks for: its "
        "kind, attributes, options and price. search[words] lists products, and click[text] "
        "presses a button or a link of the page. Click each option that you need before you click "
        "buy now, which ends the attempt. If an attempt fails, you may get another at this task."
    )
    action_format = "search[words] or click[text]"
    scored = True

    def __init__(
        self,
        data: str | os.PathLike,
        *,
        nouns: Literal["spacy", "rule"],
        goals: Literal["synthetic", "human"] = "synthetic",
        split_by: Literal["goal", "product"] = "goal",
        reward: Literal["sparse", "shaped"] = "sparse",
        terse: bool = False,
        seed: int = 0,
        cache: str | os.PathLike | None = None,
    ) -> None:
        """Opens the catalogue, and builds its index unless that is in the cache.

        `data` is the official file of products, or its folder. `seed` draws prices and caps.
        `terse` leaves out buttons and punctuation, for a model that is trained from scratch.
        """
        for name, value, choices in (
            ("goals", goals, ("synthetic", "human")),
            ("split_by", split_by, ("goal", "product")),
            ("reward", reward, ("sparse", "shaped")),
        ):
            if value not in choices:
                raise ValueError(f"{name} is {value!r}. Choose {' or '.join(choices)}.")
        self._nouns = tagger(nouns)
        self._shaped = reward == "shaped"
        self._terse = terse
        sources = files.find(data, human=goals == "human")
        folder = index.default_cache() if cache is None else Path(cache).expanduser()
        self.catalogue = Catalogue(index.indexed(sources, operator.index(seed), folder))
        self._split_by = split_by
        self._session: Session | None = None

    def tasks(self, split: Split = "all") -> Any:
        """Returns the numbers of the split's goals, as int[tasks]."""
        buckets(split)  # Refuses an unknown name.
        if split == "all":
            return np.arange(self.catalogue.goals)
        return np.flatnonzero(self.catalogue.splits(self._split_by) == index.SPLITS.index(split))

    def goal(self, task: int) -> Goal:
        """Returns the task's `Goal`, which says what the agent should buy."""
        if not 0 <= task < self.catalogue.goals:
            raise ValueError(f"There is no task {task}. The last is {self.catalogue.goals - 1}.")
        return self.catalogue.goal(operator.index(task))

    def weight(self, task: int) -> float:
        """Returns the goal's relative weight when the original WebShop draws a random task."""
        return self.catalogue.weight(self.goal(task))

    def digest(self) -> str:
        return self.catalogue.digest()

    @property
    def page(self) -> Page:
        """The current `Page`, as the original WebShop shows it."""
        return self._current().page

    def reset(self, task: int) -> Observation:
        goal = self.goal(task)
        self._session = Session(self.catalogue, self._nouns, goal)
        text = f" {goal.text}" if self._terse else f"Task: {goal.text}\n'Search'"
        return self._observe(self.page)._replace(text=text, summary=None)

    def step(self, action: str) -> Observation:
        """Plays `search[words]` or `click[text]`, in upper or lower case.

        A purchase pays only once.
        """
        was_done = self.page.done
        seen = self._observe(self._current().step(action.lower()))
        return seen._replace(reward=0.0) if was_done else seen

    def _current(self) -> Session:
        if self._session is None:
            raise ValueError("The shopper has no task yet. Call reset(task) first.")
        return self._session

    def _observe(self, page: Page) -> Observation:
        """Returns the observation of a page, with its legal actions and its reward."""
        text, summary = self._text_and_summary(page)
        actions = [_SEARCH] if page.search_bar else []
        actions += [f"click[{label}]" for label in page.clickables if label and label != "search"]
        won = page.score == 1
        if won:
            # A win ends the trial, so it must pay more than near misses in all attempts together.
            reward = _WIN
        elif self._shaped:
            reward = page.score
        else:
            reward = 0.0
        return Observation(text, actions, reward, page.done, won, page.score, summary)

    def _text_and_summary(self, page: Page) -> tuple[str, str]:
        """Returns a page's text for the prompt, and the summary that replaces it later."""
        fields = page.fields[page.header :]
        if self._terse:
            if page.done:
                fields = ("won" if page.score == 1 else "bought",)
            text = "".join(f" {field}" for field in fields if field and field not in pages.CHROME)
            return text, text
        if page.done:
            return page.text, page.text
        quoted = [f"'{field}'" for field in fields]
        brief = quoted[:_SUMMARY_FIELDS]
        omitted = len(quoted) - len(brief)
        if omitted:
            brief.append(f"({omitted} more)")
        return " [SEP] ".join(quoted), " [SEP] ".join(brief)

    def symbols(self) -> list[str]:
        """Returns each word of the terse pages, and each click as a whole, as tokens."""
        catalogue = self.catalogue
        if max(catalogue.goals, len(catalogue)) > _MAX_SYMBOLIC_GOALS or not self._terse:
            raise ValueError(
                "A model from scratch needs short pages (terse=True), and a catalogue of at most "
                f"{_MAX_SYMBOLIC_GOALS:,} goals and products. Use a pretrained model, or a smaller "
                "catalogue."
            )
        shown = [pages.results("", 2, 0, []), pages.start("")]
        for product in map(catalogue.product, range(len(catalogue))):
            shown += [pages.results("", 1, 0, [product]), pages.item("", product)]
            shown += [pages.detail("", product, which) for which in pages.DETAILS]
        observations = [self._observe(page) for page in shown]
        texts = [seen.text for seen in observations]
        texts += [" won bought", " ".join(map(str, range(10)))]
        texts += [f" {catalogue.goal(task).text}" for task in range(catalogue.goals)]
        words = {word for text in texts for word in re.findall(r" ?[\w$.]*\w|[\w\W]", text)}
        actions = {action for seen in observations for action in seen.actions}
        clicks = {f"<action>{action}</action>" for action in actions if action != _SEARCH}
        return sorted({*words, *clicks, *"0123456789", "<action>search[", "]</action>"})
