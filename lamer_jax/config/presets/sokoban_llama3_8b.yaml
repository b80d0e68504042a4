# The paper's second model, with the settings of its first.
extends: sokoban_qwen3_4b
model: {name: meta-llama/Llama-3.1-8B-Instruct}
