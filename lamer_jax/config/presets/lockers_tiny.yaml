# A tiny model from scratch on the probe Lockers, for a CPU.
# Lockers tests exploration: the agent has to combine two clues to find the prize.
extends: signpost_tiny
env: {name: lockers}
loss: {entropy_bonus: 1}
optim: {learning_rate: 1e-3, decay_steps: 3000}
train: {steps: 1600}
