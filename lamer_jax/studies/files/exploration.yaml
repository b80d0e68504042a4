title: Exploration
methods: [lamer, memory_rl, gigpo]
seeds: [0, 1, 2, 3, 4]
figure: optima
arms:
  - {}
  - methods: [lamer]
    first_seeds: 3
    train: {credit.gamma_traj: [0.1, 0.3, 0.5, 0.7, 0.9]}
