# SmolLM2-135M-Instruct on WebShop, for a CPU.
# Set env.data to the folder of WebShop's files. Use this preset only to check your setup. The model
# is too small to learn to shop, even with a mask and with the raw score as its reward.
extends: minesweeper_smol
env: {name: webshop, nouns: rule, reward: shaped}
trial: {attempts: 2, turns: 4}
prompt:
  max_tokens: 3072
  observation_tokens: 1024
  menu_tokens: 512
  summary_tokens: 64
  action_tokens: 24
train: {steps: 4}
eval: {tasks: 4}
