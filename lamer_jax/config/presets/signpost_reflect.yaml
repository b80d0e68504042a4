# Signpost with reflections as the only memory. The agent invents their code, in minutes on a CPU.
extends: signpost_tiny
trial: {memory: reflections}
credit: {signalling_bonus: 10}
loss: {entropy_bonus: 2}
optim: {decay_steps: 2000}
train: {steps: 1500}
