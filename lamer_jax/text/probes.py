"""The probes in words: English for pretrained models, symbols for those trained from scratch."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from envs_jax.probes import Lockers, Maze, Probe, Signpost, State
from envs_jax.probes.games import NOTHING
from lamer_jax.text.custom import NameSyntax
from lamer_jax.text.game import INVALID
from lamer_jax.text.wording import Phrasing


class _English(NamedTuple):
    """The English words in the observations of one probe."""

    headings: tuple[str, ...]  # before the options of each part
    answer_prefixes: tuple[str, ...]  # before the revealed answer of each part


_ENGLISH = {
    Signpost: _English(("Doors:",), (" says",)),
    Lockers: _English(("Rows:", "Columns:"), (" is", " is")),
    Maze: _English(("First fork:", "Second fork:", "Third fork:"), (" has a map:", ",", ",")),
}


_NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]


def _answer_prefixes(game: Probe) -> tuple[str, ...]:
    """Returns the English before each of a probe's clues. A sign may name several doors."""
    return _ENGLISH[type(game)].answer_prefixes + (" or",) * (game.clues - len(game.parts))


def options_in_english(game: Probe, board: str) -> str:
    """Returns the options of a task in one line, given a result of `Probe.render_text`."""
    marks = board.split()
    parts = []
    for part, heading in enumerate(_ENGLISH[type(game)].headings):
        names = marks[part * game.shown : (part + 1) * game.shown]
        parts.append(f"{heading} {', '.join(names)}.")
    return " ".join(parts)


def clues_in_english(game: Probe, board: str) -> str:
    """Returns what follows an action that has revealed something, such as " says red"."""
    told = zip(_answer_prefixes(game), board.split()[-game.clues :], strict=True)
    return "".join(f"{prefix} {name}" for prefix, name in told if name != game.marks[0])


class ProbeText:
    """The `TextGame` of a probe.

    The first observation lists the options, and each action is shown with the answers it revealed.
    """

    def __init__(self, game: Probe, turns: int, phrasing: Phrasing) -> None:
        self.game = game
        self.spellings = game.action_names
        self.syntax = NameSyntax(game.action_names)
        words = _ENGLISH[type(game)]
        symbolic = phrasing.symbolic
        sections = ["probe", type(game).__name__.lower()]
        if game.clues > len(game.parts):
            sections.append("sign that names several")
        self.wording = phrasing.wording(
            sections, doors=_NUMBERS[game.shown], sign_doors=_NUMBERS[game.clues]
        )

        def option(part: int, place: int, name: str) -> str:
            if symbolic:  # The mask of legal actions already shows the options.
                return ""
            heading = words.headings[part] if place == 0 else ""
            line_end = "\n" if place == game.shown - 1 else ""
            return f"{heading} {name}{line_end}"

        option_slots = [
            ["", *(option(part, place, name) for name in game.names)]
            for part in range(len(game.parts))
            for place in range(game.shown)
        ]
        # The path and the answers have no text here, but they tell anchors apart.
        silent_slots = [[""] * len(game.marks)] * (game.turns + game.clues)
        self.observation_slots = option_slots + silent_slots

        actions = [f" {name}" for name in game.action_names]
        self.action_slots = [[*actions, " invalid" if symbolic else " no valid action"]]
        for prefix in _answer_prefixes(game):
            answers = [f" ={name}" if symbolic else f"{prefix} {name}" for name in game.names]
            self.action_slots.append(["", *answers])
        if not symbolic:
            self.action_slots.append(["\n", " is empty\n"])

    def observe(self, state: State) -> jax.Array:
        seen = self.game.observe(state)[0].astype(jnp.int32)
        # The options are shown only before the first action.
        repeated = (jnp.arange(len(seen)) < state.options.size) & (state.path[0] != NOTHING)
        return jnp.where(repeated, 0, seen)

    def describe(self, action: jax.Array, state: State) -> jax.Array:
        empty = state.done & ~state.won & (state.told == NOTHING).all()
        named = jnp.where(action == INVALID, len(self.spellings), action)
        choices = jnp.array([named, *(state.told + 1), empty], jnp.int32)
        return choices[: len(self.action_slots)]  # Symbols have no slot for `empty`.

    def legal(self, state: State) -> jax.Array:
        legal = self.game.legal_actions(state)
        return legal | ~legal.any()

    def layout(self, start: State) -> jax.Array:
        """Returns uint32[options + parts]: a code for each option and each part of the answer."""
        answer = start.answer.astype(jnp.uint32) << 8
        return jnp.append(start.options.astype(jnp.uint32) + 1, answer + (1 << 16))

    def mistake(self, state: State) -> jax.Array:
        """Returns bool[actions]: the path of an attempt that ended with no win and no clue."""
        taken = (state.path[:, None] == jnp.arange(self.game.num_actions)).any(0)
        return taken & state.done & ~state.won & (state.told == NOTHING).all()

    def act(self, state: State, action: jax.Array) -> tuple[State, jax.Array]:
        return self.game.step(state, action)
