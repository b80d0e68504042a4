memory_rl:
  optim.learning_rate: 0.002
  loss.entropy_bonus: 7.5
gigpo:
  optim.learning_rate: 0.002
  loss.entropy_bonus: 1.5
