"""A MineSweeper board as a user writes it, and as the player sees it."""

BOARD = "? ? ? *\n? 1 ? ?\n* ? ? ?\n? ? ? ."
SEEN = BOARD.replace("*", "?")
