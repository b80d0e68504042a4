# Qwen3-4B with LoRA on one 80 GB GPU, for a text environment or a dataset of yours.
# Add env.entry, or env.grader and env.data. Token limits are measured. The rate is not tuned.
model: {name: Qwen/Qwen3-4B, lora: {rank: 32, alpha: 32}}
credit: {invalid_penalty: 0.05}  # for wins of 1
optim: {learning_rate: 1e-5}
