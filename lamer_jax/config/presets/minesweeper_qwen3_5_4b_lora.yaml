# Qwen3.5-4B with LoRA on MineSweeper, for one 80 GB GPU.
# The learning rate is a common one for LoRA, and has not been tuned.
extends: minesweeper_qwen3_4b_lora
model: {name: Qwen/Qwen3.5-4B}
