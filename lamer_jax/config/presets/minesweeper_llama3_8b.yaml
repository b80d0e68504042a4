# Llama-3.1-8B-Instruct, the paper's second model, on MineSweeper.
# The other settings are those that the paper uses for Qwen3-4B.
extends: minesweeper_qwen3_4b
model: {name: meta-llama/Llama-3.1-8B-Instruct}
