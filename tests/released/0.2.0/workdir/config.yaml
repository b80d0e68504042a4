seed: 0
method: lamer
env:
  name: dataset
  size: 6
  reward: sparse
  mines: 3
  boxes: 2
  min_solution: 5
  max_solution: 21
  max_moves: 30
  moves_per_turn: 3
  levels: null
  data: /project/questions.jsonl
  goals: synthetic
  nouns: null
  split_by: goal
  products: null
  train_on: train
  id: null
  grader: released.dataset_run:grade
  question: question
  entry: null
  args: '{}'
  workers: 0
  timeout: 60.0
  max_failures: 8
trial:
  attempts: 1
  turns: 1
  memory: trajectories
prompt:
  max_tokens: 19
  history_window: 2
  memory_window: 2
  reflect_window: null
  remark_tokens: 8
  observation_tokens: 16
  summary_tokens: 16
  menu_tokens: 0
  action_tokens: 16
  feedback_tokens: 32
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
  max_tokens: 24
  reflection_tokens: 8
  thinking_tokens: 1024
  reasoning: false
  mask: legal
  force_tags: false
  trie_tokens: 16
model:
  name: scratch
  revision: null
  dtype: auto
  attention: auto
  thinking: false
  scratch:
    layers: 1
    width: 8
    heads: 4
    mlp: 8
  lora:
    rank: 0
    alpha: 32.0
sampling:
  temperature: 1.0
  top_k: null
  top_p: 1.0
rollout:
  lanes: 64
  prefill_lanes: 16
  prefill_tokens: 24
credit:
  rule: paper
  estimator: gigpo
  attempt_reward: own
  gamma_step: 0.95
  gamma_traj: 0.6
  invalid_penalty: 0.05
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
  entropy_bonus: 0.01
  reflection_entropy_bonus: null
  kl_weight: 0.0
  value_weight: 0.1
  value_clip: 0.5
optim:
  function: adamw
  learning_rate: 0.001
  warmup_steps: 0
  decay_steps: null
  final_fraction: 0.1
  weight_decay: 0.01
  beta1: 0.9
  beta2: 0.999
  max_grad_norm: 1.0
train:
  steps: 1
  tasks: 8
  trials_per_task: 4
  minibatch_trials: 16
  epochs: 1
  filter: null
  filter_share: 0.25
  mix: null
  init_from: null
  init_step: null
  callback: null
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
  every: 50
  tasks: 6
  trials_per_task: 1
  memory: own
  split: test
  task_seed: 0
  temperature: 0.7
  top_k: null
  top_p: 1.0
  suites: null
checkpoint:
  every: 50
  keep: 2
  keep_every: null
  best: null
  best_mode: max
  timeout: 7200
log:
  trials_every: 50
  trials: 6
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
