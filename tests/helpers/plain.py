"""The game, the parser and the prompts in plain Python, for the device's to be compared with."""

import dataclasses
import itertools
import math
import re

INVALID = "invalid"


class Board:
    """Cells are (row, col), from 1."""

    def __init__(self, size, mines, opened):
        self.size, self.mines, self.opened = size, set(mines), set(opened)
        self.cells = {(r, c) for r in range(1, size + 1) for c in range(1, size + 1)}

    @classmethod
    def of(cls, state):
        cells, size = state.cells.tolist(), math.isqrt(len(state.cells))
        width = 8 * state.closed.words[0].itemsize
        closed = sum(int(word) << width * i for i, word in enumerate(state.closed.words))
        places = dict(enumerate(itertools.product(range(1, size + 1), repeat=2)))
        mines = [place for i, place in places.items() if cells[i] == 9]
        return cls(size, mines, [place for i, place in places.items() if not closed >> i & 1])

    def copy(self):
        return Board(self.size, self.mines, self.opened)

    def around(self, cell):
        return {(cell[0] + r, cell[1] + c) for r in (-1, 0, 1) for c in (-1, 0, 1)} & self.cells

    @property
    def won(self):
        return self.opened == self.cells - self.mines

    @property
    def done(self):
        return self.won or bool(self.opened & self.mines)

    def click(self, cell, shaped=False):
        if self.done:
            return 0
        before, todo = len(self.opened), [cell] if cell in self.cells else []
        while todo:
            if (here := todo.pop()) not in self.opened:
                self.opened.add(here)
                todo += [] if self.around(here) & self.mines else self.around(here)
        if self.won or not shaped:
            return 10 * self.won
        return -0.1 if self.done else {0: -1, 1: 0.5}.get(len(self.opened) - before, 2)

    def mark(self, cell):
        if cell not in self.opened:
            return "?"
        return "*" if cell in self.mines else str(len(self.around(cell) & self.mines) or ".")

    def rows(self):
        numbers = range(1, self.size + 1)
        return ["".join(self.mark((r, c)) for c in numbers) for r in numbers]

    def text(self):
        return "".join(f"Row {i}: {' '.join(row)}\n" for i, row in enumerate(self.rows(), 1))


def inside(tag, reply):
    """What stands between the first closing tag and the last opening tag before it."""
    head, closed, _ = reply.partition(f"</{tag}>")
    found = re.fullmatch(f".*<{tag}>(.*)", head, re.DOTALL)
    return found[1] if closed and found else None


def parse_action(reply):
    body = re.sub(r"\s", "", inside("action", reply) or "", flags=re.ASCII)
    found = re.fullmatch(r"\((-?\d+),(-?\d+)\)", body, re.ASCII)
    return (int(found[1]), int(found[2])) if found else INVALID


@dataclasses.dataclass
class Step:
    message: str
    attempt: int
    reflection: bool
    board: Board
    valid: bool = False
    reward: float = 0
    won: bool = False


def play(config, wording, start, reply_to, fits=lambda message: True):
    """Plays a trial. `reply_to(step)` gives each reply's text. Returns the steps."""
    trial, prompt = config.trial, config.prompt
    memory, note, steps = [], "", []

    def show(turns, window):
        return [
            f"Turn {t}: {action}\n" + (board if t > len(turns) - window else "")
            for t, (action, board) in enumerate(turns, 1)
        ]

    def ask(attempt, turns, board, outcome=None):
        """With the `outcome` of an attempt, it asks for a reflection."""
        reflection = outcome is not None
        window = prompt.reflect_window if reflection else prompt.history_window
        old = [note] if reflection else [*memory, note]
        now = show(turns, trial.turns if window is None else window) or ["No turns yet.\n"]
        head = wording.rules + (wording.review if reflection else "")
        head += f"The board at the start:\n{start.text()}"
        heading = "The turns of this attempt:\n"
        if attempt and not reflection and trial.memory != "none":
            restart = "" if turns else "Play begins again from the board at the start.\n"
            heading = f"You are now in attempt {attempt + 1}.\n{restart}{heading}"
        request = outcome + wording.reflect if reflection else wording.act
        while True:
            message = head + "".join(old) + heading + "".join(now) + request
            if fits(message):
                break
            (old or now).pop(0)
        steps.append(Step(message, attempt, reflection, board.copy()))
        return steps[-1], reply_to(steps[-1])

    for attempt in range(trial.attempts):
        board, turns = start.copy(), []
        while not board.done and len(turns) < trial.turns:
            step, reply = ask(attempt, turns, board)
            cell = parse_action(reply)
            step.reward = board.click(cell, config.env.reward == "shaped")
            step.valid, step.won = cell != INVALID, board.won
            action = "a cell off the board" if step.valid else "no valid action"
            if cell in board.cells:
                action = str(cell) + ", a mine" * (cell in board.mines)
            turns.append((action, board.text()))
        if (board.won and trial.schedule == "until_win") or attempt + 1 == trial.attempts:
            break
        outcome = f"Attempt {attempt + 1} {'was won' if board.won else 'failed'}.\n"
        remark = None
        if trial.memory in ("both", "reflections", "note"):
            step, reply = ask(attempt + 1, turns, board, outcome)
            remark = inside("remark", reply)
            step.valid = remark is not None
        if trial.memory in ("both", "trajectories"):
            memory.append(f"Attempt {attempt + 1}:\n" + "".join(show(turns, prompt.memory_window)))
        if trial.memory == "note":
            memory = [outcome]
            note = f"Your note:\n{remark}\n" if remark and remark.strip() else note
        elif trial.memory != "none":
            heading = f"Your remark after attempt {attempt + 1}:\n"
            memory.append(outcome + (f"{heading}{remark}\n" if remark else ""))
    return steps


def chat(tokenizer, message):
    return tokenizer.apply_chat_template(
        [{"role": "user", "content": message}],
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=False,
    )


def random_split(text, vocabulary, rng):
    """Spells `text` with ordinary tokens, chosen at random among all that fit."""
    if not hasattr(vocabulary.encode, "ids"):
        numbered = enumerate(vocabulary.spellings)
        vocabulary.encode.ids = {s: i for i, s in numbered if s and i not in vocabulary.control}
    ids, rest, tokens = vocabulary.encode.ids, text.encode(), []
    while rest:
        fitting = [n for n in range(1, min(len(rest), 16) + 1) if rest[:n] in ids]
        size = rng.choice([*fitting, *fitting[-1:] * 2])
        tokens.append(ids[rest[:size]])
        rest = rest[size:]
    return tokens
