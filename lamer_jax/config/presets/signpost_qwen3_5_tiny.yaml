# A tiny model with Qwen3.5's architecture on Signpost, for a CPU.
# The model is trained from scratch, which takes minutes.
extends: signpost_tiny
model:
  scratch: {family: qwen3_5, layers: 2}
