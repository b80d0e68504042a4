# The paper's settings, on the games of `alfworld-download`.
extends: minesweeper_qwen3_4b
env: {name: alfworld, workers: 16}
trial: {turns: 10}
prompt:  # Every observation of every attempt is shown, and whole.
  max_tokens: 4096
  history_window: 10
  memory_window: 10
  observation_tokens: 768
  summary_tokens: 768
  menu_tokens: 1536
train: {steps: 150, tasks: 8, minibatch_trials: 2}
