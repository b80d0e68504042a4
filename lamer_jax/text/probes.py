"""The probes in words: English for pretrained models, symbols for those trained from scratch."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from envs_jax.probes import Lockers, Maze, Probe, Signpost, State
from envs_jax.probes.games import NOTHING
from lamer_jax.text.custom import NameSyntax
from lamer_jax.text.game import INVALID, SYMBOLS, english

_AGAIN = " If an attempt fails you may get another, and the prize stays where it is.\n"


class _English(NamedTuple):
    rules: str
    action: str  # what a reply must hold
    headings: tuple[str, ...]  # before the options of each part
    telling: tuple[str, ...]  # before its answer


_ENGLISH = {
    Signpost: _English(
        "A prize is behind one of six doors. In an attempt you either open one door, or read the "
        "sign, which names the right one.",
        "a door or the sign, as <action>sign</action>",
        ("Doors:",),
        (" says",),
    ),
    Lockers: _English(
        "A prize is in one of nine lockers. A locker is named by its row and column, like B3. In "
        "an attempt you either open one, or ask for the prize's row, or ask for its column.",
        "a locker, row or column, as <action>row</action>",
        ("Rows:", "Columns:"),
        (" is", " is"),
    ),
    Maze: _English(
        "A prize lies behind three forks, and you take one way at each. In place of the first you "
        "can go to the cellar, and there search the desk or the barrel. One of them has a map of "
        "the way, but the attempt ends there.",
        "where to go, as <action>cellar</action>",
        ("First fork:", "Second fork:", "Third fork:"),
        (" has a map:", ",", ","),
    ),
}


class ProbeText:
    """A `TextGame`. The options open the prompt, and each action is shown with what it has told."""

    def __init__(self, game: Probe, turns: int, reasoning: bool, symbolic: bool) -> None:
        self.game, self.spellings = game, game.action_names
        self.syntax, words = NameSyntax(game.action_names), _ENGLISH[type(game)]
        wording = english(words.rules + _AGAIN, words.action, reasoning)
        wording = dataclasses.replace(wording, this_attempt="This attempt:\n")
        self.wording = SYMBOLS if symbolic else wording

        def option(part: int, place: int, name: str) -> str:
            if symbolic:  # The mask of legal actions says as much.
                return ""
            return f"{words.headings[part] * (not place)} {name}" + "\n" * (place == game.shown - 1)

        # The path and the answers have no text here, but they tell anchors apart.
        silent = [[""] * len(game.marks)] * (game.turns + len(game.parts))
        self.observation_slots = [
            ["", *(option(part, place, name) for name in game.names)]
            for part in range(len(game.parts))
            for place in range(game.shown)
        ] + silent
        told = [
            ["", *(f" ={name}" if symbolic else f"{before} {name}" for name in game.names)]
            for before in words.telling
        ]
        actions = [f" {name}" for name in game.action_names]
        self.action_slots = [[*actions, " invalid" if symbolic else " no valid action"], *told]
        if not symbolic:
            self.action_slots.append(["\n", " is empty\n"])

    def observe(self, state: State) -> jax.Array:
        seen = self.game.observe(state)[0].astype(jnp.int32)
        repeated = (jnp.arange(len(seen)) < state.options.size) & (state.path[0] != NOTHING)
        return jnp.where(repeated, 0, seen)

    def describe(self, action: jax.Array, state: State) -> jax.Array:
        empty = state.done & ~state.won & (state.told == NOTHING).all()
        named = jnp.where(action == INVALID, len(self.spellings), action)
        return jnp.array([named, *(state.told + 1), empty], jnp.int32)[: len(self.action_slots)]

    def legal(self, state: State) -> jax.Array:
        legal = self.game.legal_actions(state)
        return legal | ~legal.any()

    def layout(self, start: State) -> jax.Array:
        """The options and the answer."""
        answer = start.answer.astype(jnp.uint32) << 8
        return jnp.append(start.options.astype(jnp.uint32) + 1, answer + (1 << 16))

    def mistake(self, state: State) -> jax.Array:
        """The path of an attempt that has neither won nor seen anything."""
        taken = (state.path[:, None] == jnp.arange(self.game.num_actions)).any(0)
        return taken & state.done & ~state.won & (state.told == NOTHING).all()

    def act(self, state: State, action: jax.Array) -> tuple[State, jax.Array]:
        return self.game.step(state, action)
