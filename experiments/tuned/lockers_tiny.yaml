memory_rl:
  optim.learning_rate: 0.001
  loss.entropy_bonus: 1.0
gigpo:
  optim.learning_rate: 0.009
  loss.entropy_bonus: 1.0
