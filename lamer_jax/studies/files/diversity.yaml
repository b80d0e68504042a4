title: Diversity
methods: [lamer, gigpo]
players: true
seeds: [0, 1]
columns: [diversity, repeated_mistakes, repeated_attempts]
figure: columns
needs: {train.mix: false}
arms:
  - name: untrained
    untrained: true
    test: &many {eval.tasks: {times: 0.125, of: eval.trials}, eval.trials_per_task: 16}
  - name: ""
    test: *many
