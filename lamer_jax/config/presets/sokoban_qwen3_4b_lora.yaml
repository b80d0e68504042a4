# Qwen3-4B with LoRA on Sokoban, for one 80 GB GPU.
# The paper does not use LoRA. The learning rate is a common one for LoRA, and has not been tuned.
extends: sokoban_qwen3_4b
model: {lora: {rank: 32, alpha: 32}}
optim: {learning_rate: 1e-5}
