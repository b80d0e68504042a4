lamer:
  optim.learning_rate: 0.002
  loss.entropy_bonus: 0.5
memory_rl:
  optim.learning_rate: 0.002
  loss.entropy_bonus: 0.5
gigpo:
  optim.learning_rate: 0.006
  loss.entropy_bonus: 0.5
