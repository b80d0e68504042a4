# The paper's MineSweeper board, for the small decoder on symbols. Minutes on a CPU.
extends: minesweeper_tiny
env: {size: 6}
trial: {memory: trajectories}
loss: {entropy_bonus: 0.05}
optim: {decay_steps: 2000}
train: {steps: 2000}
eval: {every: 250}
checkpoint: {every: 250}
log: {trials_every: 250}
