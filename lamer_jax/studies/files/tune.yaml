title: Tuning on the validation split
methods: [lamer, gigpo, grpo, rloo, ppo, memory_rl]
seeds: [100]
figure: bars
tunes: true
set: {eval.split: validation}
arms:  # Every method gets the same five points.
  - train:
      - optim.learning_rate: [{times: 1}, {times: 0.3333333333333333}, {times: 3}]
        loss.entropy_bonus: {times: 1}
      - optim.learning_rate: {times: 1}
        loss.entropy_bonus: [{times: 5}, {times: 25}]
