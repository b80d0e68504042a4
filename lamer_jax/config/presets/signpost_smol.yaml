# SmolLM2-135M-Instruct on a probe of exploration, in few words. Minutes on a CPU.
env: {name: signpost}
trial: {attempts: 3, turns: 1, memory: trajectories}
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: bfloat16  # Take float32 on a CPU that lacks bfloat16 instructions.
  lora: {rank: 16}
prompt:
  system: Play.
  memory_window: 0
  reflect_window: 0
  remark_tokens: 8
  wording:
    rules: |
      Find the door with the prize. The sign names it.
    review: ""
    earlier_attempt: ""
    lost: ""  # A trajectory shows the failure: "red is empty".
    remark: "Note:"
    attempt_number: ""
    restart: ""
    this_attempt: ""
    no_turns: ""
    turn: ""
    act: ""
    reflect: Your note?
reply: {max_tokens: 1, reflection_tokens: 10, reasoning: false, mask: legal, force_tags: true}
credit: {gamma_traj: 0.9}
loss: {entropy_bonus: 1}
optim: {learning_rate: 3e-4}
train:
  steps: 20
  tasks: 16
  trials_per_task: 4
  minibatch_trials: 32
  # The model would never choose the sign. This teaches it every legal action alike, and no more.
  warm_start: {steps: 4, player: RandomPlayer, learning_rate: 1e-3}
eval: {every: 20, tasks: 128, top_k: null, top_p: 1}
checkpoint: {every: 10, keep: 1}
