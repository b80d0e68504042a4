# A tiny model from scratch on the paper's 6x6 MineSweeper, for a CPU.
# Training takes minutes.
extends: minesweeper_tiny
env: {size: 6}
trial: {memory: trajectories}
loss: {entropy_bonus: 0.05}
optim: {decay_steps: 2000}
train: {steps: 2000}
eval: {every: 250}
checkpoint: {every: 250}
log: {trials_every: 250}
