# The paper's Sokoban task, with the recipe of minesweeper_small. Minutes on a CPU.
extends: minesweeper_small
env: {name: sokoban, size: 6, boxes: 2, moves_per_turn: 3}
