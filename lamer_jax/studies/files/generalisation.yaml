title: Signposts that were never trained on
config: signpost_tiny
methods: [lamer, memory_rl]
seeds: [0, 1, 2, 3, 4]
needs: {env.doors: true}
figure: bars
arms:
  - {name: as trained}
  - {name: 9 doors, test: {env.doors: 9}}
  - {name: "a sign that names {value} of 6", test: {env.doors: 6, env.sign_doors: [2, 3]}}
