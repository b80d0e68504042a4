seed: 0
method: lamer
env:
  name: minesweeper
  size: 4
  reward: shaped
  mines: 2
  boxes: 2
  min_solution: 5
  max_solution: 21
  max_moves: 30
  moves_per_turn: 3
  levels: null
  data: null
  goals: synthetic
  nouns: null
  split_by: goal
  products: null
  train_on: train
  entry: null
  args: '{}'
  workers: 0
  timeout: 60.0
  max_failures: 8
trial:
  attempts: 3
  turns: 3
  memory: both
prompt:
  max_tokens: 2048
  history_window: 1
  memory_window: 0
  reflect_window: 0
  remark_tokens: 1
  observation_tokens: 512
  summary_tokens: 256
  menu_tokens: 512
  action_tokens: 64
  wording:
    rules: null
    earlier_attempt: null
    remark: null
    remark_end: null
    this_attempt: null
    no_turns: null
    turn: null
    act: null
    reflect: null
reply:
  max_tokens: 1
  reflection_tokens: 3
  reasoning: false
  mask: legal
  trie_tokens: 1024
model:
  name: scratch
  dtype: auto
  scratch:
    layers: 1
    width: 8
    heads: 2
    mlp: 8
  lora:
    rank: 0
    alpha: 32.0
sampling:
  temperature: 1.0
  top_k: null
  top_p: 1.0
rollout:
  lanes: 8
  prefill_lanes: 8
  prefill_tokens: 24
credit:
  rule: paper
  estimator: gigpo
  attempt_reward: own
  gamma_step: 0.95
  gamma_traj: 0.6
  invalid_penalty: 0.5
  step_weight: 1.0
  divide_by_std: false
  gae_lambda: 1.0
  advantage_function: null
loss:
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: 3.0
  entropy_bonus: 0.01
  kl_weight: 0.0
  value_weight: 0.1
  value_clip: 0.5
optim:
  learning_rate: 0.003
  decay_steps: 400
  final_fraction: 0.1
  weight_decay: 0.01
  max_grad_norm: 1.0
train:
  steps: 20
  tasks: 2
  trials_per_task: 8
  minibatch_trials: 8
  microbatch_tokens: 512
  remat: false
  attention: auto
  warm_start:
    steps: 0
    player: null
    trials: null
    won_only: false
    learning_rate: null
eval:
  every: 10
  tasks: 16
  trials_per_task: 1
  memory: own
  split: test
  task_seed: 0
  temperature: 0.7
  top_k: null
  top_p: 1.0
checkpoint:
  every: 50
  keep: 1
log:
  trials_every: 99
  trials: 1
  profile_step: null
  report: false
  tensorboard: false
  wandb_project: null
mesh:
  data: null
  fsdp: null
  tensor: null
cluster:
  auto_detect: false
  timeout: 100
  compilation_cache: ~/.cache/lamer-jax
