# SmolLM2-135M-Instruct on ALFWorld, for a CPU.
# A mask allows only legal actions. Run `alfworld-download` first to get the games.
extends: minesweeper_smol
env: {name: alfworld, workers: 2}
trial: {attempts: 2, turns: 6}
prompt: {observation_tokens: 384, menu_tokens: 256, summary_tokens: 64, action_tokens: 24}
train: {steps: 4}
eval: {tasks: 6}
