# SmolLM2-135M-Instruct on MineSweeper, for a CPU.
# The model needs the mask, because it hardly ever writes a valid action without one.
# Reasoning is off, because it would use up the short replies and leave every remark empty.
# Rewards are shaped, because four trials seldom include a win, and equal scores teach nothing.
env: {name: minesweeper, size: 6, mines: 3, reward: shaped}
trial: {attempts: 3, turns: 7, memory: both}
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
prompt: {history_window: 1, memory_window: 0, reflect_window: 1, remark_tokens: 32}
reply: {max_tokens: 24, reflection_tokens: 40, reasoning: false, mask: legal}
optim: {learning_rate: 1e-5}
train:
  steps: 10
  tasks: 1
  trials_per_task: 4
  minibatch_trials: 4
eval: {every: 10, tasks: 16}
checkpoint: {every: 2, keep: 1}
log: {trials_every: 1}
