# A probe of exploration: a maze whose map lies off the path. From scratch, on a CPU.
extends: signpost_tiny
env: {name: maze}
trial: {turns: 3}
loss: {entropy_bonus: 1}
