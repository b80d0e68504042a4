# SmolLM2-135M-Instruct on a CPU, with the mask and the shaped rewards of `minesweeper_smol`.
extends: minesweeper_smol
env: {name: sokoban, size: 6, boxes: 2, moves_per_turn: 3}
