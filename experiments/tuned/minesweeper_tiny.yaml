lamer:
  optim.learning_rate: 0.001
  loss.entropy_bonus: 0.05
gigpo:
  optim.learning_rate: 0.001
  loss.entropy_bonus: 0.25
grpo:
  optim.learning_rate: 0.001
  loss.entropy_bonus: 0.05
rloo:
  optim.learning_rate: 0.001
  loss.entropy_bonus: 0.25
ppo:
  optim.learning_rate: 0.001
  loss.entropy_bonus: 0.05
memory_rl:
  optim.learning_rate: 0.001
  loss.entropy_bonus: 0.05
