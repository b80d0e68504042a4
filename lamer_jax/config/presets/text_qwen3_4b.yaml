# Qwen3-4B with LoRA on your text environment or dataset, for one 80 GB GPU.
# Set env.entry for an environment, or env.grader and env.data for a dataset.
# The run measures the token limits at start-up.
# The learning rate has not been tuned.
model: {name: Qwen/Qwen3-4B, lora: {rank: 32, alpha: 32}}
credit: {invalid_penalty: 0.05}  # This suits a win that pays 1.
optim: {learning_rate: 1e-5}
