# The same as signpost_smol, with the model's own reflections as its only memory.
# The warm start's remark repeats the last action and what that showed.
extends: signpost_smol
trial: {memory: reflections}
prompt.wording: {lost: "No prize.\n", remark: "", remark_end: ""}
reply: {reflection_tokens: 12}
# The bonus keeps the sign in play until the model has learned to use it. On a reflection it would
# pay for noise, and the KL term keeps those English.
loss: {entropy_bonus: 2, reflection_entropy_bonus: 0, kl_weight: 1}
train: {steps: 60}
eval: {every: 60}
