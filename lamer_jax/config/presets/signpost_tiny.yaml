# A probe of exploration: six doors and a sign. From scratch, in under a minute on a CPU.
extends: minesweeper_tiny
env: {name: signpost}
trial: {turns: 1, memory: trajectories}
rollout: {lanes: 128, prefill_lanes: 64, prefill_tokens: 4}
credit: {gamma_traj: 0.9}
loss: {entropy_bonus: 0.1}
optim: {decay_steps: 200}
train: {steps: 200, minibatch_trials: 32, microbatch_tokens: 256}
eval: {every: 200}
checkpoint: {every: 200}
log: {trials_every: 200}
