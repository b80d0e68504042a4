# SmolLM2-135M-Instruct on a CPU, with the mask. Set env.data to the folder of WebShop's files.
# The reward is the raw score, because four trials seldom hold a win.
extends: minesweeper_smol
env: {name: webshop, nouns: rule, reward: shaped}
trial: {attempts: 2, turns: 4}
prompt:
  max_tokens: 3072
  observation_tokens: 1024
  menu_tokens: 512
  summary_tokens: 64
  action_tokens: 24
reply: {max_tokens: 24, reasoning: false}
train: {steps: 4}
eval: {tasks: 4}
