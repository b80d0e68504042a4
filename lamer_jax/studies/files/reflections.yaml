title: Reflections as the only memory
config: signpost_reflect
methods: [lamer]
seeds: [0, 1, 2, 3, 4]
needs: {credit.signalling_bonus: true}
figure: bars
arms:
  - {name: its own reflections}
  - {name: another task's, test: {eval.memory: swapped}}
  - {name: trained without the bonus, train: {credit.signalling_bonus: 0}, first_seeds: 2}
