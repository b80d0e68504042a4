"""Records what a release stores and offers. Run it in that release's checkout:

    PYTHONPATH=.:tests python PATH/TO/record.py FOLDER

FOLDER gets a workdir that was stopped at step 10, the metrics of 20 steps for a JAX game and for
a text environment, and the public names. `0.1.0/` is from commit 3acc9a8.

The text environment comes from that checkout too. Older releases have it in `tests/text_envs.py`,
which is why `tests` is on the path.
"""

import importlib
import inspect
import json
import shutil
import sys
import tempfile
from pathlib import Path

import lamer_jax
from lamer_jax.config.keys import KEYS

try:
    from tests.helpers.text_envs import COUNTER
except ModuleNotFoundError:
    from text_envs import COUNTER

SMALL = {"train.steps": 20, "eval.every": 10, "checkpoint.keep": 1, "optim.learning_rate": 3e-3}
SMALL |= {"model.scratch.width": 8, "model.scratch.heads": 2, "model.scratch.mlp": 8}
SMALL |= {"log.report": False, "log.tensorboard": False, "log.trials": 1, "log.trials_every": 99}
GAME = {"env.size": 4, "env.mines": 2, "env.reward": "shaped", "trial.turns": 3}
GAME |= {"train.tasks": 2, "train.minibatch_trials": 8, "eval.tasks": 16, "rollout.lanes": 8}
RUNS = {"game": SMALL | GAME, "text": COUNTER | SMALL}
MODULES = ["sokoban", "minesweeper", "players", "gym", "host", "host.webshop", "host.alfworld"]


def public():
    """For each name and each member of `Run`, its parameters; and the config's keys."""

    def parameters(value):
        try:
            return [*inspect.signature(value).parameters]
        except (TypeError, ValueError):
            return []

    found = {"keys": list(KEYS)}
    for name in ("lamer_jax", "envs_jax", *(f"envs_jax.{each}" for each in MODULES)):
        module = importlib.import_module(name)
        found |= {f"{name}.{each}": parameters(getattr(module, each)) for each in module.__all__}
    members = (name for name in vars(lamer_jax.Run) if not name.startswith("_"))
    return found | {f"Run.{name}": parameters(getattr(lamer_jax.Run, name)) for name in members}


def main(folder):
    folder.mkdir()
    (folder / "public.json").write_text(json.dumps(public()) + "\n")
    for name, settings in RUNS.items():
        with tempfile.TemporaryDirectory() as workdir:
            with lamer_jax.Run(lamer_jax.load_config("minesweeper_tiny", settings), workdir) as run:
                run.train(10)
                if name == "game":
                    shutil.copytree(workdir, folder / "workdir")
                    for marker in (folder / "workdir").rglob("commit_success.txt"):
                        marker.write_text("")  # It names the folder that it was written to.
                run.train()
            shutil.copy(Path(workdir, "metrics.jsonl"), folder / f"{name}.jsonl")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
