# A probe of exploration: a bandit in which two clues have to be combined. From scratch, on a CPU.
extends: signpost_tiny
env: {name: lockers}
loss: {entropy_bonus: 1}
optim: {learning_rate: 1e-3, decay_steps: 3000}
train: {steps: 1600}
