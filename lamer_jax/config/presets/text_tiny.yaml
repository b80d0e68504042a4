# A small decoder from scratch, for a text environment or a dataset of yours that lists its actions.
# Add env.entry, or env.grader and env.data. Token limits are measured.
trial: {attempts: 3, memory: trajectories}
model:
  name: scratch
  scratch: {layers: 2, width: 64, heads: 4, mlp: 64}
prompt: {remark_tokens: 8, feedback_tokens: 32}
reply: {max_tokens: 24, reflection_tokens: 8, reasoning: false, mask: legal}
credit: {invalid_penalty: 0.05}  # for wins of 1
loss: {entropy_bonus: 0.01}
optim: {learning_rate: 1e-3}
train:
  steps: 100
  tasks: 16
  trials_per_task: 4
  minibatch_trials: 16
eval: {every: 50, tasks: 256, top_k: null, top_p: 1}
checkpoint: {every: 50}
log: {trials_every: 50}
