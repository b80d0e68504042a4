gigpo:
  optim.learning_rate: 0.001
  loss.entropy_bonus: 0.05
memory_rl:
  optim.learning_rate: 0.001
  loss.entropy_bonus: 0.01
