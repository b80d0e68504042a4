# Qwen3-4B on WebShop, with the paper's settings.
# Set env.data to the folder of WebShop's files.
extends: minesweeper_qwen3_4b
env: {name: webshop, goals: synthetic, nouns: spacy}
trial: {turns: 12}
prompt:
  max_tokens: 8192
  history_window: 5
  memory_window: 3
  observation_tokens: 2048
  summary_tokens: 512
  menu_tokens: 2048
train: {steps: 150, tasks: 8, minibatch_trials: 2}
