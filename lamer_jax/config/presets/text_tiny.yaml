# A tiny model from scratch on your text environment or dataset, for a CPU.
# Set env.entry for an environment, or env.grader and env.data for a dataset.
# The run measures the token limits at start-up.
# The environment or dataset must list its legal actions, unless you set reply.mask to grammar.
trial: {attempts: 3, memory: trajectories}
model:
  name: scratch
  scratch: {layers: 2, width: 64, heads: 4, mlp: 64}
prompt: {remark_tokens: 8, feedback_tokens: 32}
reply: {max_tokens: 24, reflection_tokens: 8, reasoning: false, mask: legal}
credit: {invalid_penalty: 0.05}  # This suits a win that pays 1.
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
