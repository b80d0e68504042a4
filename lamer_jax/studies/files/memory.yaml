title: Memory
methods: [lamer]
seeds: [0, 1]
columns: [repeated_mistakes, repeated_attempts]
arms:
  - name: trained with {value}
    methods: [lamer]
    train: {trial.memory: [both, trajectories, reflections, none]}
  - name: both, tested {value}
    methods: [lamer]
    train: {trial.memory: both}
    test: {eval.memory: [blank, swapped]}
