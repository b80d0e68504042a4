# A tiny model from scratch on 5x5 MineSweeper, for a CPU.
# The model reads symbols instead of English. Training takes minutes and downloads nothing.
env: {name: minesweeper, size: 5, mines: 3}
trial: {attempts: 3, turns: 7, memory: both}
model:
  name: scratch
  scratch: {layers: 1, width: 64, heads: 4, mlp: 64}
prompt: {history_window: 1, memory_window: 0, reflect_window: 0, remark_tokens: 1}
reply: {max_tokens: 1, reflection_tokens: 3, reasoning: false, mask: legal}
loss: {entropy_bonus: 0.01}
optim: {learning_rate: 1e-3, decay_steps: 400}
train:
  steps: 400
  tasks: 16
  trials_per_task: 8
  minibatch_trials: 16
eval: {every: 50, tasks: 2048, top_k: null, top_p: 1}
checkpoint: {every: 50}
log: {trials_every: 50}
