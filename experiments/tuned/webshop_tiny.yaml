gigpo:
  optim.learning_rate: 0.001
  loss.entropy_bonus: 0.15
