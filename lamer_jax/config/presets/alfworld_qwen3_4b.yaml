# Qwen3-4B on ALFWorld, with the paper's settings.
# Run `alfworld-download` first to get the games.
extends: minesweeper_qwen3_4b
env: {name: alfworld, workers: 16}
trial: {turns: 10}
prompt:  # The prompt shows every observation of every attempt in full.
  max_tokens: 4096
  history_window: 10
  memory_window: 10
  observation_tokens: 768
  summary_tokens: 768
  menu_tokens: 1536
train: {steps: 150, tasks: 8, minibatch_trials: 2}
