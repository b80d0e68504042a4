"""Sokoban in plain Python, on sets of (row, col), for the device's to be compared with."""

import collections
import re

from tests.helpers.plain import INVALID, inside

STEPS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
NAMES = list(STEPS)


class Level:
    """A position is the player's cell and a frozenset of boxes."""

    def __init__(self, rows):
        cells = {(r, c): char for r, row in enumerate(rows) for c, char in enumerate(row)}

        def where(chars):
            return frozenset(cell for cell, char in cells.items() if char in chars)

        self.shape = len(rows), max(map(len, rows))
        self.floor, self.targets = where(" .$*@+"), where(".*+")
        (player,) = where("@+")
        self.start = player, where("$*")

    def move(self, position, name):
        (player, boxes), (down, right) = position, STEPS[name]
        ahead, beyond = ((player[0] + k * down, player[1] + k * right) for k in (1, 2))
        if ahead in self.floor and ahead not in boxes:
            return ahead, boxes
        if ahead in boxes and beyond in self.floor and beyond not in boxes:
            return ahead, boxes - {ahead} | {beyond}
        return position

    def distance(self, position):
        """The length of a shortest solution, by a forward search, or None."""
        lengths, queue = {position: 0}, collections.deque([position])
        while queue:
            here = queue.popleft()
            if here[1] == self.targets:
                return lengths[here]
            for there in (self.move(here, name) for name in STEPS):
                if there not in lengths:
                    lengths[there] = lengths[here] + 1
                    queue.append(there)
        return None

    def cornered(self, position):
        """Whether walls alone hold a box that is off target."""
        return any(
            not {(r - 1, c), (r + 1, c)} <= self.floor
            and not {(r, c - 1), (r, c + 1)} <= self.floor
            for r, c in position[1] - self.targets
        )

    def frozen_near(self, position, centre):
        """Whether a box off target is held on both axes, by what is within 2 moves of `centre`."""
        row, col = centre
        near = {(row + r, col + c) for r in range(-2, 3) for c in range(abs(r) - 2, 3 - abs(r))}
        walls, held = near - self.floor, near & position[1]
        for _ in range(len(held)):
            fixed = walls | held
            held = {
                (r, c)
                for r, c in held
                if {(r - 1, c), (r + 1, c)} & fixed and {(r, c - 1), (r, c + 1)} & fixed
            }
        return bool(held - self.targets)

    def rows(self, position):
        def char(cell):
            pair = "@+" if cell == position[0] else "$*" if cell in position[1] else " ."
            return pair[cell in self.targets] if cell in self.floor else "#"

        return ["".join(char((r, c)) for c in range(self.shape[1])) for r in range(self.shape[0])]


def xsb(board):
    """An observation as XSB rows."""
    return ["".join(" .$*@+#"[value] for value in row) for row in board.tolist()]


def parse_turn(reply, limit):
    words = re.sub(r"\s", "", inside("action", reply) or "", flags=re.ASCII).lower().split(",")
    return words[:limit] if set(words) <= set(STEPS) else INVALID
