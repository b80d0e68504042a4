# A tiny model from scratch on the probe Maze, for a CPU.
# Maze tests exploration: the agent has to leave the path to find the map.
extends: signpost_tiny
env: {name: maze}
trial: {turns: 3}
loss: {entropy_bonus: 1}
