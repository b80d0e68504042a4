# A tiny model from scratch in a synthetic WebShop, for a CPU.
# Training takes minutes and downloads nothing.
env: {name: webshop, products: 30, nouns: rule, reward: shaped}
trial: {attempts: 3, turns: 6, memory: both}
model:
  name: scratch
  scratch: {layers: 2, width: 64, heads: 4, mlp: 64}
prompt:
  history_window: 1
  memory_window: 0
  reflect_window: 0
  remark_tokens: 1
  observation_tokens: 64
  summary_tokens: 1
  menu_tokens: 0
  action_tokens: 3
reply: {max_tokens: 3, reflection_tokens: 3, reasoning: false, mask: legal, trie_tokens: 24}
loss: {entropy_bonus: 0.03}
optim: {learning_rate: 1e-3, decay_steps: 700}
train:
  steps: 300  # The model keeps improving up to step 600.
  tasks: 8
  trials_per_task: 8
  minibatch_trials: 16
eval: {every: 100, tasks: 512, top_k: null, top_p: 1}
checkpoint: {every: 50}
log: {trials_every: 50}
