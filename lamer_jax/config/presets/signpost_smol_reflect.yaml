# Like signpost_smol, but reflections are the only memory.
extends: signpost_smol
trial: {memory: reflections}
