# A probe of exploration: six doors and a sign. From scratch, in about a minute on a CPU.
extends: minesweeper_tiny
env: {name: signpost}
trial: {turns: 1, memory: both}
credit: {gamma_traj: 0.9}
# The bonus keeps the sign in play until the model has learned what it says. On a reflection it
# would pay for random symbols, which look like clues.
loss: {entropy_bonus: 1.5, reflection_entropy_bonus: 0}
optim: {learning_rate: 2e-3, decay_steps: 400}
train: {steps: 200, tasks: 64, trials_per_task: 4, minibatch_trials: 128}
eval: {every: 2000}
checkpoint: {every: 500}
log: {trials_every: 500}
