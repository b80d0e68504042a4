# Qwen3-4B on Sokoban, with the paper's settings.
# Apart from the game, the paper's settings are the same as for MineSweeper.
extends: minesweeper_qwen3_4b
env: {name: sokoban, size: 6, boxes: 2, moves_per_turn: 3}
