# The paper's settings, which differ between the two games only in the game.
extends: minesweeper_qwen3_4b
env: {name: sokoban, size: 6, boxes: 2, moves_per_turn: 3}
