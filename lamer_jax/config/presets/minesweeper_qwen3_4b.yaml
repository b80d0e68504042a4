# Qwen3-4B on MineSweeper, with the paper's settings.
env: {name: minesweeper, size: 6, mines: 3, reward: sparse}
trial: {attempts: 3, turns: 7, memory: both}
model: {name: Qwen/Qwen3-4B}
prompt: {max_tokens: 2048, history_window: 2, memory_window: 2, reflect_window: null}
reply: {max_tokens: 1024, reflection_tokens: 1024, reasoning: true, mask: none}
sampling: {temperature: 1}
credit: {rule: paper, estimator: gigpo, gamma_step: 0.95, gamma_traj: 0.6}
loss: {clip_low: 0.2, clip_high: 0.2, dual_clip: 3, entropy_bonus: 0.001}
optim: {learning_rate: 1e-6, weight_decay: 0.01, max_grad_norm: 1}
train:
  steps: 300
  tasks: 16
  trials_per_task: 8
  minibatch_trials: 4  # These trials have about 64 turns and reflections.
eval: {tasks: 128, temperature: 0.7, top_k: 20, top_p: 0.8}
cluster: {auto_detect: true}
