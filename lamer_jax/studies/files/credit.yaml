title: The rule of credit
methods: [lamer]
seeds: [0, 1]
arms:
  - name: "{value} rule"
    methods: [lamer]
    train: {credit.rule: [paper, release]}
