seed: 0
method: lamer
env:
  name: signpost
  size: 6
  reward: sparse
  mines: 3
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
  id: null
  grader: null
  question: question
  entry: null
  args: '{}'
  workers: 0
  timeout: 60.0
  max_failures: 8
trial:
  attempts: 3
  turns: 1
  memory: trajectories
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
  feedback_tokens: 256
  system: null
  wording:
    rules: null
    earlier_attempt: null
    remark: null
    remark_end: null
    feedback: null
    this_attempt: null
    no_turns: null
    turn: null
    act: null
    reflect: null
reply:
  max_tokens: 1
  reflection_tokens: 3
  thinking_tokens: 1024
  reasoning: false
  mask: legal
  force_tags: false
  trie_tokens: 1024
model:
  name: scratch
  revision: null
  dtype: auto
  attention: auto
  thinking: false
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
  lanes: 128
  prefill_lanes: 64
  prefill_tokens: 4
credit:
  rule: paper
  estimator: gigpo
  attempt_reward: own
  gamma_step: 0.95
  gamma_traj: 0.9
  invalid_penalty: 0.5
  step_weight: 1.0
  divide_by_std: false
  gae_lambda: 1.0
  advantage_function: null
loss:
  function: clip
  aggregation: token
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: 3.0
  entropy_bonus: 0.5
  reflection_entropy_bonus: null
  kl_weight: 0.0
  value_weight: 0.1
  value_clip: 0.5
optim:
  function: adamw
  learning_rate: 0.002
  warmup_steps: 0
  decay_steps: 400
  final_fraction: 0.1
  weight_decay: 0.01
  beta1: 0.9
  beta2: 0.999
  max_grad_norm: 1.0
train:
  steps: 6
  tasks: 4
  trials_per_task: 4
  minibatch_trials: 8
  epochs: 1
  filter: null
  filter_share: 0.25
  mix:
  - name: signs
    weight:
      '1': 2.0
      '5': 1.0
  - name: small
    weight: 1.0
    credit.gamma_traj: 0.9
    env.mines: 1
    env.name: minesweeper
    env.size: 3
  init_from: null
  init_step: null
  callback: null
  microbatch_tokens: 256
  remat: false
  attention: blockwise
  warm_start:
    steps: 0
    player: null
    trials: null
    won_only: false
    learning_rate: null
eval:
  every: 3
  tasks: 16
  trials_per_task: 1
  memory: own
  split: test
  task_seed: 0
  temperature: 0.7
  top_k: null
  top_p: 1.0
  suites: null
checkpoint:
  every: 500
  keep: 1
  keep_every: null
  best: null
  best_mode: max
  timeout: 7200
log:
  trials_every: 500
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
