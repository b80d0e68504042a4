"""ALFWorld's text games (Shridhar et al., 2021), on the packages `alfworld` and `textworld`."""

import hashlib
import importlib.util
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any, Literal

from envs_jax.host.protocol import Observation, TextEnv
from envs_jax.splits import Split, buckets

__all__ = ["ALFWorld"]

_KINDS = {
    "pick_and_place_simple": "pick",
    "look_at_obj_in_light": "look",
    "pick_clean_then_place_in_recep": "clean",
    "pick_heat_then_place_in_recep": "heat",
    "pick_cool_then_place_in_recep": "cool",
    "pick_two_obj_and_place": "pick2",
}
_TRAINED = ("pick", "look", "clean", "heat")
_FOLDERS = ("train", "valid_seen", "valid_unseen")
_GAME = "game.tw-pddl"
_HINT = "Run `alfworld-download`, and give the folder that holds json_2.1.1."
_WIN = 10.0
_PARSERS = threading.Lock()  # TextWorld's parsers are shared by the whole process.


class ALFWorld(TextEnv):
    """ALFWorld's household tasks as a text environment.

    The training split has four kinds of task. The splits `validation` (ALFWorld's valid_seen) and
    `test` (valid_unseen) have all six kinds.

    Within one process, only one instance runs at a time. To play games in parallel, use more worker
    processes.
    """

    rules = (
        "You are a robot in a household. Complete the task with one command a turn. You have to go "
        "to a place before you can use it, open what is closed to see inside, and can carry one "
        "thing at a time. If an attempt fails, you may get another in the same room, with "
        "everything back in its place."
    )
    action_format = "command"
    kinds = tuple(_KINDS.values())

    def __init__(
        self,
        data: str | os.PathLike | None = None,
        train_on: Literal["train", "valid_seen"] = "train",
    ) -> None:
        """Lists the games in the folder `data`, by default where `alfworld-download` writes."""
        if train_on not in ("train", "valid_seen"):
            raise ValueError(f"Cannot train on {train_on!r}. Choose train or valid_seen.")
        if importlib.util.find_spec("alfworld") is None:
            raise ValueError(
                "The package alfworld is not installed. In a clone of lamer-jax, run: pip install "
                '".[alfworld]"'
            )
        root = Path(data or os.environ.get("ALFWORLD_DATA") or "~/.cache/alfworld").expanduser()
        self._root = root / "json_2.1.1" if (root / "json_2.1.1").is_dir() else root
        self.games = [
            path
            for folder in _FOLDERS
            for path in sorted(self._root.glob(f"{folder}/*/*/{_GAME}"))
            if _may_be_used(path)
        ]
        if not self.games:
            raise ValueError(f"{root} holds no ALFWorld game. {_HINT}")
        self._train_on = train_on
        self._loaded = -1  # the task whose game `_env` holds
        self._env: Any = None
        self._solvable: dict[int, bool] = {}

    def tasks(self, split: Split) -> list[int]:
        """Returns the split's indices into `games`.

        This reads the split's files, to leave out the unsolvable games.
        """
        buckets(split)  # Refuses an unknown name.
        if split == "validation" and self._train_on == "valid_seen":
            raise ValueError(
                "valid_seen cannot both train and validate, and train_on is valid_seen. Evaluate "
                "on the test split instead."
            )
        folder = {"train": self._train_on, "validation": "valid_seen", "test": "valid_unseen"}
        tasks = []
        for task, path in enumerate(self.games):
            if split != "all" and _split_folder(path) != folder[split]:
                continue
            if split == "train" and self.kind(task) not in _TRAINED:
                continue
            if self._is_solvable(task):
                tasks.append(task)
        if not tasks:
            raise ValueError(f"{self._root / folder.get(split, '')} holds no usable game. {_HINT}")
        return tasks

    def _is_solvable(self, task: int) -> bool:
        """Returns whether the game's file marks it as solvable. Each file is read only once."""
        if task not in self._solvable:
            try:
                game = json.loads(self.games[task].read_bytes())
                missing = {"pddl_domain", "grammar", "pddl_problem"} - set(game)
                if missing:
                    raise ValueError(f"it lacks {min(missing)}")
                self._solvable[task] = bool(game.get("solvable"))
            except (OSError, ValueError, TypeError, AttributeError) as error:
                raise ValueError(
                    f"{self.games[task]} is no game file that ALFWorld can read: {error}. {_HINT}"
                ) from None
        return self._solvable[task]

    def kind(self, task: int) -> str:
        return _KINDS[_task_type(self.games[task])]

    def digest(self) -> str:
        names = [str(path.relative_to(self._root)) for path in self.games]
        return hashlib.sha256(json.dumps(names).encode()).hexdigest()

    def reset(self, task: int) -> Observation:
        with _PARSERS:
            return self._reset(task)

    def _reset(self, task: int) -> Observation:
        argv = sys.argv[:]
        path = str(self.games[task])
        try:
            # A new environment leaks a copy of the planner's library, so one is kept.
            if self._env is None:
                self._env = _start(path)
            elif self._loaded != task:
                self._env.load(path)
            self._loaded = task
            return self._observe(self._env.reset())
        finally:
            sys.argv = argv  # TextWorld overwrites it.

    def step(self, action: str) -> Observation:
        if self._env is None:
            raise ValueError("No game has been started yet. Call reset(task) first.")
        if self._seen.won:  # TextWorld would go on, and pay again.
            return self._seen._replace(reward=0.0)
        with _PARSERS:
            return self._observe(self._env.step(action.lower())[0])

    def _observe(self, state: Any) -> Observation:
        """Converts TextWorld's state to an observation, and keeps that as the latest."""
        won = bool(state["won"])
        actions = [command for command in state.admissible_commands if command != "help"]
        reward = _WIN if won else 0.0
        self._seen = Observation(state.feedback, actions, reward, done=won, won=won)
        return self._seen


def _split_folder(game: Path) -> str:
    """Returns which of `_FOLDERS` holds a game, whose path ends in `folder/task/trial/file`."""
    return game.parts[-4]


def _task_folder(game: Path) -> str:
    return game.parts[-3]


def _task_type(game: Path) -> str:
    """Returns ALFWorld's name for the game's kind of task, which begins its folder's name."""
    return _task_folder(game).partition("-")[0]


def _may_be_used(game: Path) -> bool:
    """Returns whether a game has a known kind, no movable or sliced object, and a trajectory."""
    name = _task_folder(game)
    plain = _task_type(game) in _KINDS and "movable" not in name and "Sliced" not in name
    return plain and game.with_name("traj_data.json").exists()


def _start(path: str) -> Any:
    """Returns a TextWorld environment that has loaded the game at `path`."""
    import textworld
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler

    requested = textworld.EnvInfos(won=True, admissible_commands=True)
    return textworld.start(path, requested, wrappers=[AlfredDemangler()])
