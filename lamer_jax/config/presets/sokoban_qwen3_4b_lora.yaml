# Qwen3-4B on one 80 GB GPU. Not the paper's method: LoRA, at a usual rate that is not tuned here.
extends: sokoban_qwen3_4b
model: {lora: {rank: 32, alpha: 32}}
optim: {learning_rate: 1e-5}
