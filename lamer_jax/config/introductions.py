"""The text with which `lamer keys` introduces each section of a config."""

# The empty name stands for the top level.
INTRODUCTIONS = {
    "": "These keys belong to no section.",
    "env": (
        "These keys choose the environment and configure it. Most of them apply to only one kind "
        "of environment, which their description names."
    ),
    "trial": (
        "These keys shape a trial, which is a series of attempts at one task. An attempt is one "
        "episode, and consists of turns. Between two attempts, the agent may write a reflection. "
        "The text between `<remark>` and `</remark>` in a reflection is its remark, and the rest "
        "of the reflection is never shown again. `trial.memory` decides whether later attempts see "
        "the remarks, the earlier turns, or both."
    ),
    "prompt": (
        "These keys decide how much a prompt shows. A token limit in this section cuts text only "
        "if you or a preset have set it. Any other limit "
        "[grows](text-environments.md#token-limits) when a text does not fit."
    ),
    "prompt.wording": (
        "Each of these keys replaces one fixed text of the prompt, and `null` keeps the "
        "environment's own text. Within your text, `{default}` stands for the environment's own "
        'text, as in `rules: "{default} Be brief."`. Where a description mentions `{n}`, that '
        "placeholder stands for the number of the attempt or turn. In `won`, `lost` and "
        "`turn_reward`, `{reward}` stands for the reward of the attempt or turn."
    ),
    "reply": "These keys limit the length and the form of the model's replies.",
    "model": "These keys choose the model and how it is computed.",
    "model.scratch": (
        "These keys give the shape of a model from scratch, which `model.name: scratch` selects. "
        "The vocabulary of such a model is specific to its game and, in MineSweeper, to the "
        "board's size. All Sokoban boards up to 10×10 share one vocabulary."
    ),
    "model.lora": (
        "Low-rank adaptation (LoRA) freezes a pretrained model, and trains two small factors, A "
        "and B, for every matrix of each layer."
    ),
    "sampling": (
        "These keys set how replies are sampled in training. The loss uses the same distribution."
    ),
    "rollout": (
        "A rollout samples the trials of one batch. Each lane of the sampler plays one trial after "
        "another, and a prefill pass reads prompts into the KV cache. [Speed and "
        "memory](#speed-and-memory) explains what `auto` chooses."
    ),
    "credit": "These keys turn rewards into [returns and advantages](method.md#credit).",
    "loss": "These keys define the loss that each update minimizes.",
    "optim": "These keys choose the optimizer and the schedule of its learning rate.",
    "train": (
        "These keys set the length of training, the size of its batches, and the weights that it "
        "starts from."
    ),
    "train.warm_start": (
        "A [warm start](runs.md#a-warm-start) trains the model to imitate a scripted player or "
        "saved trials before step 0 of reinforcement learning."
    ),
    "eval": (
        "These keys decide when the model is evaluated, and on which tasks. An evaluation samples "
        "with its own `temperature`, `top_k` and `top_p`, and ignores the section `sampling`."
    ),
    "checkpoint": "These keys decide when checkpoints are saved, and which ones are kept.",
    "log": "These keys decide what a run records in addition to `metrics.jsonl`.",
    "mesh": (
        "These keys arrange the devices in a [mesh](scaling.md#the-mesh) with three axes. A "
        "replica is a group of devices that runs the model on its own share of the batch. The run "
        "chooses each size that is `null`."
    ),
    "cluster": "These keys control runs on several hosts, and the cache of compiled programs.",
}
