# The same as signpost_smol, with the model's own reflections as its only memory.
extends: signpost_smol
trial: {memory: reflections}
