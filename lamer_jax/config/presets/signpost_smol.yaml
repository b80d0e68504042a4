# SmolLM2-135M-Instruct with LoRA on the probe Signpost, for a CPU.
# The prompts have only a few words, so training takes minutes.
env: {name: signpost}
trial: {attempts: 3, turns: 1, memory: both}
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: bfloat16  # Use float32 on a CPU that lacks bfloat16 instructions.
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
    lost: ""  # The trajectory or the note already shows the failure, as in "red is empty".
    remark: "Note:"
    remark_end: ""
    attempt_number: ""
    restart: ""
    this_attempt: ""
    no_turns: ""
    turn: ""
    act: ""
    reflect: Your note?
reply: {max_tokens: 1, reflection_tokens: 12, reasoning: false, mask: legal, force_tags: true}
credit: {gamma_traj: 0.9}
# The KL term keeps the reflections in English, and preserves the model's habit of copying from its
# memory. Reflections get no entropy bonus, because it would reward noise.
loss: {entropy_bonus: 1, reflection_entropy_bonus: 0, kl_weight: 1}
# Without a warm-up, Adam's first steps can make the model stop reading the sign.
optim: {learning_rate: 3e-4, warmup_steps: 3, decay_steps: 26}
train:
  steps: 24
  tasks: 16
  trials_per_task: 4
  minibatch_trials: 32
  # The warm start teaches the model to try every legal action equally often in the first attempt,
  # and to write a remark that repeats what the attempt showed. Later attempts are left out, because
  # random play in them would teach the model to ignore its memory.
  warm_start: {steps: 4, player: RandomPlayer, learning_rate: 1e-3, later_turns: false}
eval: {every: 24, tasks: 128, top_k: null, top_p: 1}
checkpoint: {every: 10, keep: 1}
