memory_rl:
  optim.learning_rate: 0.002
  loss.entropy_bonus: 5.0
gigpo:
  optim.learning_rate: 0.00067
  loss.entropy_bonus: 1.0
