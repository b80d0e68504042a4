"""Text environments for the tests. Worker processes import them from here."""

import contextlib
import ctypes
import itertools
import json
import os
import subprocess
import time
from pathlib import Path

from envs_jax.host import Observation, TextEnv
from envs_jax.host.alfworld import ALFWorld
from tests.helpers import plain


class MineSweeper(TextEnv):
    """The plain-Python game, in the symbols of `minesweeper_tiny`, with shaped rewards."""

    def __init__(self, size, train, test):
        self.size, self.boards, self.trained = size, [*train, *test], len(train)
        self.cells = list(itertools.product(range(1, size + 1), repeat=2))

    def tasks(self, split):
        every = range(len(self.boards))
        return every[: self.trained] if split == "train" else every[self.trained :]

    def reset(self, task):
        self.board = plain.Board(self.size, *(map(tuple, cells) for cells in self.boards[task]))
        return self.show()

    def step(self, action):
        cell = plain.parse_action(f"<action>{action}</action>")
        return self.show(self.board.click(cell, shaped=True))._replace(echo=self.word(cell))

    def word(self, cell):
        return f" {cell[0]},{cell[1]}={self.board.mark(cell)}"

    def show(self, reward=0):
        board = self.board
        text = "".join(self.word(cell) for cell in self.cells if cell in board.opened)
        closed = [str(cell) for cell in self.cells if cell not in board.opened]
        return Observation(text, closed, reward, board.done, board.won)

    def symbols(self):
        words = [f" {row},{col}={mark}" for row, col in self.cells for mark in ".12345678*?"]
        actions = [f"<action>{cell}</action>" for cell in [*self.cells, (0, 0)]]
        return [*words, *actions, " off", " invalid"]


class Counter(TextEnv):
    """`b` pays 1, and two of them win. On the tasks in `faults` each second step goes wrong.

    While the file `cured` exists nothing does. With `pids`, each instance leaves its process's
    number in that folder.
    """

    kinds = ("even", "odd")
    scored = True

    def __init__(self, faults=None, cured="", pids=None):
        self.faults, self.cured, self.pids = faults or {}, cured, pids
        if pids:
            Path(pids, str(os.getpid())).touch()

    def tasks(self, split):
        return range(4) if split == "train" else range(4, 8)

    def kind(self, task):
        return self.kinds[task % 2]

    def reset(self, task):
        self.task, self.played = task, ""
        return Observation(f" {task}", ["a", "b"])

    def step(self, action):
        self.played += action
        if len(self.played) == 2 and not os.path.exists(self.cured):
            match self.faults.get(str(self.task)):
                case "raise":
                    raise KeyError("no such thing")
                case "offline":
                    raise ConnectionRefusedError
                case "exit":
                    raise SystemExit(1)
                case "hang":
                    time.sleep(30)
                case "freeze":  # with a child, and without letting go of Python's lock
                    Path(self.pids, str(subprocess.Popen(["sleep", "600"]).pid)).touch()
                    ctypes.PyDLL(None).sleep(600)
                case "die":
                    os._exit(7)
                case "nan":
                    return Observation("", reward=float("nan"))
                case "tuple":
                    return "", 0, False
                case "print":
                    print("{not a reply}", flush=True)
        count = self.played.count("b")
        text = f" {self.played}"
        return Observation(text, ["a", "b"], action == "b", won=count == 2, score=count / 2)

    def symbols(self):
        return [*" ab01234567", "<action>a</action>", "<action>b</action>"]


class Sleeper(Counter):
    """The first held-out reset takes `seconds`, and leaves the file `awake`, after start-up."""

    def __init__(self, seconds, awake):
        super().__init__()
        self.seconds, self.awake = seconds, Path(awake)

    def reset(self, task):
        with contextlib.suppress(FileExistsError):
            if task in self.tasks("test"):
                self.awake.touch(exist_ok=False)
                time.sleep(self.seconds)
        return super().reset(task)


COUNTER = {  # overrides of minesweeper_tiny
    "env.name": "custom",
    "env.entry": "tests.helpers.text_envs:Counter",
    "trial.attempts": 2,
    "trial.turns": 2,
    "trial.memory": "trajectories",
    "prompt.observation_tokens": 4,
    "prompt.summary_tokens": 4,
    "prompt.menu_tokens": 0,
    "prompt.action_tokens": 1,
    "reply.trie_tokens": 8,
    "rollout.lanes": 4,
    "train.tasks": 4,
    "train.trials_per_task": 4,
    "train.minibatch_trials": 4,
    "train.microbatch_tokens": 64,
    "eval.tasks": 4,
}


class Recital(TextEnv):
    """Shows `text`, and offers `actions`."""

    def __init__(self, text="", actions=("go",)):
        self.seen = Observation(text, actions)

    def tasks(self, split):
        return [split == "train"]

    def reset(self, task):
        return self.seen

    def step(self, action):
        return self.seen


class Walkthrough(ALFWorld):
    """Offers only each game's next recorded action, so that any model has to play it."""

    def __init__(self, data):
        super().__init__(data, "valid_seen")
        rows = map(json.loads, Path(data, "walkthroughs.jsonl").read_text().splitlines())
        self.recorded = {Path(data, row["game"]): row for row in rows}

    def tasks(self, split):
        return super().tasks("all")

    def reset(self, task):
        row, seen = self.recorded[self.games[task]], super().reset(task)
        assert seen.text == row["observation"]
        assert seen.actions == [a for a in row["admissible_commands"] if a != "help"]
        self.todo = list(row["steps"])
        return self.narrowed(seen)

    def step(self, action):
        seen, step = super().step(action), self.todo.pop(0)
        assert (action, seen.text, seen.won) == (step["action"], step["observation"], not self.todo)
        return self.narrowed(seen)

    def narrowed(self, seen):
        wanted = [step["action"] for step in self.todo[:1]]
        return seen._replace(actions=[action for action in seen.actions if action in wanted])


class Doors(TextEnv):
    """One of five doors wins, and an attempt is one guess. It would play on, and it prints.

    Task t raises at its guess if t is in `broken`. The file `winners` says how many doors win.
    """

    doors = tuple("12345")

    def __init__(self, tests=999, broken=(), winners=None, split_at=1000):
        self.tests, self.broken, self.split_at = tests, broken, split_at
        self.winners = int(Path(winners).read_text()) if winners else 1

    def tasks(self, split):
        first = self.split_at
        return range(first) if split == "train" else range(first, first + self.tests)

    def digest(self):
        return str(self.winners)

    def reset(self, task):
        print("A new game!")
        self.task = task
        return Observation(" closed", self.doors)

    def step(self, action):
        if self.task in self.broken:
            raise RuntimeError("The hinge broke")
        won = (int(action) + self.task) % 5 < self.winners
        return Observation(" open", self.doors, reward=10 * won, done=not won, won=won)

    def symbols(self):
        return [" closed", " open", *(f"<action>{door}</action>" for door in self.doors)]


DOORS = COUNTER | {
    "env.entry": "tests.helpers.text_envs:Doors",
    "trial.turns": 3,
    "reply.trie_tokens": 16,
}


class Letter(TextEnv):
    """Random play never opens the letter, whose code stands in its middle."""

    gives_feedback = True

    def __init__(self, prize=1):
        self.prize = prize

    def tasks(self, split):
        return range(2) if split == "train" else range(8, 12)

    def reset(self, task):
        self.code = str(task)
        return Observation("A letter.")

    def step(self, action):
        if action == "open":
            return Observation(f"{'blah ' * 20}CODE {self.code}. {'blah ' * 20}")
        won = action == self.code
        return Observation("Done.", reward=self.prize * won, won=won, done=True)

    def random_action(self, seen, rng):
        return str(rng.randrange(2))
