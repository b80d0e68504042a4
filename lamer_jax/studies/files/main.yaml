title: Methods
methods: [lamer, gigpo, grpo, rloo, ppo, memory_rl, zero_shot, react, reflexion]
players: true
seeds: [0, 1, 2]
columns: [repeated_mistakes, repeated_attempts]
