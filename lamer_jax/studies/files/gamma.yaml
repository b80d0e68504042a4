title: The discount across attempts
methods: [lamer]
seeds: [0, 1]
arms:
  - methods: [lamer]
    train: {credit.gamma_traj: [0, 0.3, 0.6, 0.9]}
