# SmolLM2-135M-Instruct on Sokoban, for a CPU.
# Like minesweeper_smol, this preset uses a mask and shaped rewards.
extends: minesweeper_smol
env: {name: sokoban, size: 6, boxes: 2, moves_per_turn: 3}
