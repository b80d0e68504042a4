# SmolLM2-135M-Instruct on a probe of exploration, in few words. Minutes on a CPU.
env: {name: signpost}
trial: {attempts: 3, turns: 1, memory: trajectories}
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: bfloat16  # Take float32 on a CPU that lacks bfloat16 instructions.
  lora: {rank: 16}
prompt:
  system: You play a game.
  memory_window: 0
  reflect_window: 0
  remark_tokens: 8
  wording:
    rules: |
      A prize is behind one door. Answer with a door's colour to open it, or with sign to read the sign, which names that door. You have three attempts.
    earlier_attempt: "Tried:"
    remark: "Note:"
    this_attempt: ""
    no_turns: ""
    turn: ""
    act: ""
    reflect: Your note?
reply: {max_tokens: 1, reflection_tokens: 10, reasoning: false, mask: legal, force_tags: true}
rollout: {lanes: 64, prefill_lanes: 32, prefill_tokens: 8}
credit: {gamma_traj: 0.9}
loss: {entropy_bonus: 0.1}
optim: {learning_rate: 3e-4}
train:
  steps: 60
  tasks: 8
  trials_per_task: 8
  minibatch_trials: 32
  microbatch_tokens: 384
  remat: false
eval: {every: 20, tasks: 128, top_k: null, top_p: 1}
checkpoint: {every: 10, keep: 1}
