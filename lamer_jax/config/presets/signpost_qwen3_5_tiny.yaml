# A small model of Qwen3.5's architecture learns Signpost from scratch, in minutes on a CPU.
extends: signpost_tiny
model:
  scratch: {family: qwen3_5, layers: 2}
