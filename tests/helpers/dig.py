"""The notebook's game, as an example of a user's own."""

import json

from lamer_jax import load_config
from tests.helpers.paths import ROOT

# The notebook's imports and game.
NOTEBOOK = ROOT / "experiments" / "notebooks" / "2_game_and_advantage.ipynb"
CELLS = ["".join(cell["source"]) for cell in json.loads(NOTEBOOK.read_bytes())["cells"][1:3]]
exec("\n".join(CELLS).replace("import pandas as pd", ""), names := {})


class Dig(names["Dig"]):
    pass


class Leaky(Dig):
    def reset(self, key, split="train"):
        return super().reset(key, "train")


def dig(game=Dig, preset="minesweeper_tiny", **more):
    settings = {"env.name": "custom", "env.entry": game, "trial.turns": 1, "eval.tasks": 8}
    return load_config(preset, settings | {"prompt.memory_window": 1} | more)
