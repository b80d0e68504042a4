title: The warm start
methods: [lamer]
seeds: [0, 1, 2]
columns: [repeated_mistakes, repeated_attempts]
needs: {train.warm_start.steps: true}
set: {loss.kl_weight: 0, credit.rule: paper}
arms:
  - {name: warm start alone, methods: [lamer], train: {train.steps: 0}}
  - {name: then RL, methods: [lamer]}
  - {name: "tested {value}", methods: [lamer], test: {eval.memory: [blank, swapped]}}
  - {name: RL with kl_weight 0.3, methods: [lamer], train: {loss.kl_weight: 0.3}}
  - {name: RL under the release rule, methods: [lamer], train: {credit.rule: release}}
