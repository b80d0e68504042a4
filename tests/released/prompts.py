"""Records the English prompts of a release. Run it in that release's checkout:

    PYTHONPATH=. python PATH/TO/prompts.py MODEL_FOLDER FILE

The model is any with a chat template, as a policy gets plain text. `0.2.0/prompts.json` is from
commit 6d8526d. It has a digest of each case's prompts, the last of them, and one stored config.
"""

import hashlib
import json
import random
import re
import sys
import tempfile
from pathlib import Path

import lamer_jax
from envs_jax.host import Observation, TextEnv
from envs_jax.probes import Signpost

COMMON = {"eval.tasks": 2, "trial.turns": 3, "rollout.lanes": 1, "prompt.max_tokens": 2900}
BARE = {"reply.reasoning": False}
CASES = {
    "minesweeper": {"env.size": 4, "prompt.wording.reflect": "Be brief. {default}"},
    "reflections": BARE | {"env.mines": 1, "trial.memory": "reflections"},
    "sokoban": {"env.name": "sokoban"},
    "one_move": BARE | {"env.name": "sokoban", "env.moves_per_turn": 1, "trial.memory": "none"},
    "signpost": {"env.name": "signpost", "trial.memory": "trajectories"},
    "lockers": BARE | {"env.name": "lockers"},
    "maze": {"env.name": "maze"},
    "game": {"env.entry": "prompts:Doors"},
    "text": {"env.entry": "prompts:Riddle"},
}
ACTIONS = {
    "minesweeper": ["(1, 1)", "(2, 3)", "(4, 4)", "(9, 9)"],
    "sokoban": ["up, left, down", "right, right", "down", "left, up, up"],
    "signpost": ["sign", "red", "blue"],
    "lockers": ["row", "column", "A1"],
    "maze": ["cellar", "desk", "north"],
    "custom": ["sign", "red"],
}


class Doors(Signpost):
    pass


class Riddle(TextEnv):
    rules = "  Name the $colour.\n"
    action_format = "a colour"
    gives_feedback = True

    def tasks(self, split):
        return range(8) if split == "train" else range(8, 16)

    def reset(self, task):
        return Observation(f"Riddle {task}.", ["red", "sign"])

    def step(self, action):
        return Observation(f"Not {action}.", ["red", "sign"], done=action == "red", feedback="No.")


def asked(config, **options):
    """Returns the prompts that a policy gets, whose replies depend on their number alone."""
    prompts, rng = [], random.Random(0)

    def policy(messages):
        prompts.append(messages[-1]["content"])
        if "<remark>" in prompts[-1]:
            return rng.choice(["<remark>Try again.</remark>", "No tags."])
        return f"<action>{rng.choice([*ACTIONS[config.env.name], '?'])}</action>"

    lamer_jax.evaluate(config, policy=policy, progress=False, **options)
    return prompts


def summary(prompts):
    return {"digest": hashlib.sha256(json.dumps(prompts).encode()).hexdigest(), "last": prompts[-1]}


def settings(name, model):
    return COMMON | CASES[name] | {"model.name": str(model)}


def main(model, file):
    recorded = {}
    for name in CASES:
        config = lamer_jax.load_config(None, settings(name, model))
        with tempfile.TemporaryDirectory() as log:
            recorded[name] = summary(asked(config, log=log))
            if name == "minesweeper":
                stored = Path(log, "config.yaml").read_text()
                recorded["config.yaml"] = re.sub(re.escape(model), "MODEL", stored)
    file.write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
