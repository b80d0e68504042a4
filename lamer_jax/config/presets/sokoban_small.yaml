# A tiny model from scratch on the paper's Sokoban task, for a CPU.
# The other settings are those of minesweeper_small. Training takes minutes.
extends: minesweeper_small
env: {name: sokoban, size: 6, boxes: 2, moves_per_turn: 3}
