# Llama-3.1-8B-Instruct, the paper's second model, on Sokoban.
# The other settings are those that the paper uses for Qwen3-4B.
extends: sokoban_qwen3_4b
model: {name: meta-llama/Llama-3.1-8B-Instruct}
