# A probe of exploration: a bandit in which two clues have to be combined. From scratch, on a CPU.
extends: signpost_tiny
env: {name: lockers}
