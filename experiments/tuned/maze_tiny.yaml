lamer:
  optim.learning_rate: 0.00067
  loss.entropy_bonus: 0.5
memory_rl:
  optim.learning_rate: 0.002
  loss.entropy_bonus: 2.5
gigpo:
  optim.learning_rate: 0.002
  loss.entropy_bonus: 0.5
