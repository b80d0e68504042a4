# A tiny model from scratch on Sokoban, for a CPU.
# The model reads symbols instead of English. Training takes minutes and downloads nothing.
extends: minesweeper_tiny
env: {name: sokoban, size: 6, boxes: 2, moves_per_turn: 3}
optim: {decay_steps: 600}
train: {steps: 600}
eval: {every: 100}
