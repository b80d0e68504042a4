# Like minesweeper_tiny, but reflections are the only memory.
# A warm start teaches the model to write reflections.
extends: minesweeper_tiny
trial: {memory: reflections}
loss: {entropy_bonus: 0.05}
train:
  warm_start: {steps: 60, player: MineAvoider, learning_rate: 3e-3}
eval: {every: 100}
