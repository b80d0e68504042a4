# Like signpost_tiny, but reflections are the only memory.
# The agent invents its own code for the reflections. Training takes minutes on a CPU.
extends: signpost_tiny
trial: {memory: reflections}
credit: {signalling_bonus: 10}
loss: {entropy_bonus: 2}
optim: {decay_steps: 2000}
train: {steps: 1500}
