# A tiny model from scratch on the probe Signpost, for a CPU.
# Signpost tests exploration: a prize is behind one of six doors, and a sign names that door.
# Training takes about a minute.
extends: minesweeper_tiny
env: {name: signpost}
trial: {turns: 1, memory: both}
credit: {gamma_traj: 0.9}
# The entropy bonus keeps the model reading the sign until it has learned what the sign means.
# Reflections get no bonus, because it would reward random symbols, which look like clues.
loss: {entropy_bonus: 1.5, reflection_entropy_bonus: 0}
optim: {learning_rate: 2e-3, decay_steps: 400}
train: {steps: 200, tasks: 64, trials_per_task: 4, minibatch_trials: 128}
eval: {every: 2000}
checkpoint: {every: 500}
log: {trials_every: 500}
