# A small decoder, trained from scratch on symbols. Minutes on a CPU, with no download.
extends: minesweeper_tiny
env: {name: sokoban, size: 6, boxes: 2, moves_per_turn: 3}
optim: {decay_steps: 600}
train: {steps: 600}
eval: {every: 100}
