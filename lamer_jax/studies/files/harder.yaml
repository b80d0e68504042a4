title: Harder tasks than in training
methods: [lamer, gigpo]
players: true
seeds: [0, 1]
figure: conditions
arms:
  - name: "{value} {key}"
    test: {difficulty: [{plus: 0}, {plus: 1}, {plus: 2}]}
