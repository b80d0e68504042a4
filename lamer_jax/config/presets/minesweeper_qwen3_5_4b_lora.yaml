# Qwen3.5-4B on one 80 GB GPU, with LoRA at a usual learning rate that is not tuned here.
extends: minesweeper_qwen3_4b_lora
model: {name: Qwen/Qwen3.5-4B}
