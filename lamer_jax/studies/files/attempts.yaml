title: More attempts than in training
methods: [lamer, gigpo]
players: true
seeds: [0, 1]
arms:
  - name: ""
    test: {trial.attempts: {times: 2}}
