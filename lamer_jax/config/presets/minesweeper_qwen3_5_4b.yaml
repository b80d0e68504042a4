# Qwen3.5-4B on MineSweeper, with the paper's settings for Qwen3-4B.
# The paper does not use this model.
extends: minesweeper_qwen3_4b
model: {name: Qwen/Qwen3.5-4B}
