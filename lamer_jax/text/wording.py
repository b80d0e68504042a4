"""The fixed texts of a prompt. They are data, with a file in `wordings/` for each version.

A file has one set of sections for English, and one for the symbols of a model from scratch. The
sections that apply to a game are merged in order. A text may name another entry, or a fact of the
game, as `$name`. A text that no section gives is empty.
"""

import dataclasses
import functools
import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from lamer_jax.config import WordingConfig
from lamer_jax.config.hooks import is_users
from lamer_jax.config.task import NUMBERED_WORDINGS

_FILES = Path(__file__).parent / "wordings"


@dataclasses.dataclass(frozen=True)
class Wording:
    """The fixed texts of a prompt, which `WordingConfig` describes.

    Each text is tokenized by itself. If it ends where the tokenizer would cut anyway, after one
    newline or before a space, the joined ids are the tokenizer's own.
    """

    rules: str
    review: str
    opening: str
    earlier_attempt: str
    earlier_start: str
    won: str
    lost: str
    feedback: str
    remark: str
    remark_end: str
    no_remark: str
    attempt_number: str
    restart: str
    this_attempt: str
    no_turns: str
    turn: str
    dead_end: str
    turn_reward: str
    act: str
    reflect: str

    def variants(self, name: str, count: int) -> list[str]:
        """Returns a text once for each number from 1 to `count`, with that in place of `{n}`."""
        text = getattr(self, name)
        if name not in NUMBERED_WORDINGS:
            return [text] * count
        return [text.replace("{n}", str(number)) for number in range(1, count + 1)]


class Phrasing(NamedTuple):
    """What decides a game's wording, apart from the game."""

    reasoning: bool
    symbolic: bool  # for a model from scratch
    version: int = 2
    goes_on_after_wins: bool = False
    memory: str = "both"  # `trial.memory`
    own_texts: WordingConfig = WordingConfig()  # the user's, which replace the game's

    def wording(self, sections: Sequence[str], has_wins: bool = True, **facts: Any) -> Wording:
        """Returns the wording of a game that has those `sections` of the file, and those facts."""
        conditions = {
            "with reasoning": self.reasoning,
            "with a note": self.memory == "note",
            "with a rule of the user's": is_users("trial.memory", self.memory),
            "after wins": self.goes_on_after_wins or not has_wins,
            "without wins": not has_wins,
        }
        names = ["always", *(name for name, holds in conditions.items() if holds), *sections]
        available = _read(self.version)["symbols" if self.symbolic else "english"]
        entries: dict[str, str] = {}
        for name in names:
            entries |= available.get(name, {})
        texts = {}
        for name, own in self.own_texts:
            default = _filled(entries.get(name, ""), entries, facts)
            texts[name] = default if own is None else own.replace("{default}", default)
        return Wording(**texts)

    def around_rules(self, rules: str, actions: str, has_wins: bool, **facts: Any) -> Wording:
        """Returns the wording of an environment that brings its `rules`, and may have no board.

        `actions` is the section that says what a reply must hold.
        """
        sections = ["own rules", actions]
        if rules.strip():
            sections.append("own rules that are given")
        return self.wording(sections, has_wins, own_rules=rules.strip(), **facts)


def counted(number: int, noun: str) -> str:
    """Returns a number with its noun, such as "1 mine" or "3 mines"."""
    suffix = "" if number == 1 else "s"
    return f"{number} {noun}{suffix}"


@functools.cache
def _read(version: int) -> dict[str, dict[str, dict[str, str]]]:
    return yaml.safe_load((_FILES / f"{version}.yaml").read_text(encoding="utf-8"))


def _filled(text: str, entries: Mapping[str, str], facts: Mapping[str, Any]) -> str:
    """Returns `text` with each `$name` replaced by a fact, or by an entry that is filled in."""
    template = string.Template(text)
    values = {
        name: facts[name] if name in facts else _filled(entries[name], entries, facts)
        for name in template.get_identifiers()
    }
    return template.substitute(values)
