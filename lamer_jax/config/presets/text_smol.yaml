# SmolLM2-135M-Instruct with LoRA on your text environment or dataset, for a CPU.
# Set env.entry for an environment, or env.grader and env.data for a dataset.
# The run measures the token limits at start-up.
# The learning rate has not been tuned.
trial: {attempts: 3, memory: both}
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 16, alpha: 32}}
prompt: {remark_tokens: 32, feedback_tokens: 64}
# Without the mask, this model hardly ever writes the tags.
reply: {max_tokens: 24, reflection_tokens: 32, reasoning: false, mask: grammar}
credit: {invalid_penalty: 0.05}  # This suits a win that pays 1.
optim: {learning_rate: 1e-4}
train:
  steps: 20
  tasks: 2
  trials_per_task: 4
  minibatch_trials: 4
eval: {every: 10, tasks: 32}
checkpoint: {every: 5}
log: {trials_every: 5}
