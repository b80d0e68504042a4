# SmolLM2-135M-Instruct on 4x4 MineSweeper with short prompts, for a CPU.
# A reply has room only for the action. This preset has not been shown to learn (docs/results.md).
extends: minesweeper_smol
env: {size: 4, mines: 2}
model: {dtype: bfloat16}  # Use float32 on a CPU that lacks bfloat16 instructions.
prompt:
  reflect_window: 0
  remark_tokens: 16
  wording:
    rules: >
      MineSweeper with 2 mines. Open every safe ? cell, and no mine. A digit counts the mines
      around it. After a failure you retry the same board.
    review: ""
    opening: ""
    attempt_number: ""
    restart: ""
    this_attempt: "This attempt:\n"
    no_turns: ""
    turn: ""
    act: (row, column)?
    reflect: What must you avoid next time?
reply: {max_tokens: 11, reflection_tokens: 20}
optim: {learning_rate: 1e-4}
train: {steps: 36, tasks: 4, trials_per_task: 4, minibatch_trials: 8}
eval: {every: 12, tasks: 128}
