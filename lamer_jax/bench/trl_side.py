"""TRL's side of a comparison: `GRPOTrainer` repeats the work in `work.json`.

It runs as a script in its own process, in a folder with that file and `options.json`, and writes
`figures.json`. It imports nothing of ours, which would add to its start-up.
"""

import json
import math
import random
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

Trial = list[dict[str, Any]]  # its replies; see `our_side._replies`
Row = tuple[list[int], list[int]]  # a sequence to train on: its ids, and 1 for each sampled one


class Trainer(trl.GRPOTrainer):
    """A `GRPOTrainer` that spends no time on a microbatch of nothing but filler.

    TRL needs the same number of rows in every step, but the number of replies varies.
    """

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if not inputs["tool_mask"].any():
            return torch.zeros((), device=self.accelerator.device, requires_grad=True)
        return super().compute_loss(model, inputs, *args, **kwargs)


class Replay(transformers.TrainerCallback):
    """Plays each step's trials with TRL's sampler, and records the step's work and its end."""

    def __init__(self, work: list[list[Trial]], one_conversation: bool) -> None:
        self.work = work
        self.one_conversation = one_conversation
        self.steps: list[dict[str, Any]] = []

    def rollout(self, prompts: list[str], trainer: Trainer) -> dict[str, Any]:
        """The `rollout_func`. It samples a turn at a time, for all trials that are not over."""
        trials = self.work[len(self.steps)]
        counts = {"replies": 0, "prompt_tokens": 0, "reply_tokens": 0, "updates": 0}
        self.steps.append(counts)
        rows: dict[tuple[int, int], Row] = {}  # by trial and turn
        for turn in range(max(map(len, trials))):
            playing = []
            for number, trial in enumerate(trials):
                if turn >= len(trial):
                    continue
                continues = self.one_conversation and turn > 0
                ids, sampled = rows.setdefault((number, 0 if continues else turn), ([], []))
                shown = trial[turn]["message" if continues else "prompt"]
                ids += shown
                sampled += [0] * len(shown)
                playing.append((ids, sampled, trial[turn]["length"]))
            longest = max(length for *_, length in playing)
            replies = _generate(trainer, [ids for ids, *_ in playing], longest)
            for (ids, sampled, length), reply in zip(playing, replies, strict=True):
                kept = reply[:length]
                counts["replies"] += 1
                counts["prompt_tokens"] += len(ids)
                counts["reply_tokens"] += len(kept)
                ids += kept
                sampled += [1] * len(kept)
        return _as_batch(list(rows.values()), len(prompts))

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        """Counts an optimizer update, and notes the time."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.steps[-1]["updates"] += 1
        self.steps[-1]["end"] = time.time()


def _generate(trainer: Trainer, prompts: list[list[int]], length: int) -> list[list[int]]:
    """Samples `length` tokens after each prompt, with the method that TRL's own turns use."""
    if trainer.use_vllm:
        trainer.vllm_generation.generation_kwargs |= {"max_tokens": length, "ignore_eos": True}
    else:
        trainer.generation_config.update(min_new_tokens=length, max_new_tokens=length)
    return trainer._generate_single_turn(prompts, None, 1)[0]


def _as_batch(rows: list[Row], size: int) -> dict[str, Any]:
    """Returns `rows`, filled up to `size`, in the form that TRL takes from a `rollout_func`.

    TRL pads every prompt to the batch's longest, but sorts completions by length and trims each
    microbatch. So all that follows the shortest prompt is passed as a completion, under a mask.
    """
    cut = min(sampled.index(1) for _, sampled in rows)
    filler = rows[0][0][: cut + 1], [0] * (cut + 1)
    rows = rows + [filler] * (size - len(rows))
    return {
        "prompt_ids": [ids[:cut] for ids, _ in rows],
        "completion_ids": [ids[cut:] for ids, _ in rows],
        "env_mask": [sampled[cut:] for _, sampled in rows],
        "logprobs": None,
    }


def _batch_sizes(work: list[list[Trial]], options: dict[str, Any]) -> tuple[int, int]:
    """Returns the rows in a microbatch, and the microbatches in an update."""
    if options["peer"] == "trl-chat":
        rows = len(work[0])
        lengths = [
            sum(len(reply.get("message") or reply["prompt"]) + reply["length"] for reply in trial)
            for trial in work[0]
        ]
    else:
        rows = max(sum(map(len, trials)) for trials in work)
        lengths = [len(reply["prompt"]) + reply["length"] for trial in work[0] for reply in trial]
    rows = math.ceil(rows / options["updates"])
    wanted = options["microbatch_tokens"] * len(lengths) / sum(lengths)
    # A power of two divides the usual batches, and so needs no filler.
    microbatch = min(rows, 2 ** max(0, round(math.log2(wanted))))
    return microbatch, math.ceil(rows / microbatch)


def main() -> None:
    """Trains, and writes the figures."""
    options = json.loads(Path("options.json").read_text())
    work = json.loads(Path("work.json").read_text())
    on_cpu = options["platform"] == "cpu"
    if not on_cpu and not torch.cuda.is_available():
        sys.exit(
            "error: This build of PyTorch cannot use the device. Install a build that can, or "
            "leave TRL out of --against."
        )
    microbatch, accumulated = _batch_sizes(work, options)
    rows = microbatch * accumulated * options["updates"]
    rank = options["lora_rank"]
    config = trl.GRPOConfig(
        output_dir="trl",
        max_steps=len(work) * options["updates"],
        per_device_train_batch_size=microbatch,
        gradient_accumulation_steps=accumulated,
        generation_batch_size=rows,
        num_generations=rows,  # The groups decide only the advantages, and not the work.
        beta=0.0,
        learning_rate=options["learning_rate"],
        lr_scheduler_type="constant",
        model_init_kwargs={"dtype": options["dtype"] if rank else "float32"},
        bf16=options["dtype"] == "bfloat16",
        activation_checkpointing=options["remat"],
        use_cpu=on_cpu,
        use_vllm=options["peer"] == "trl-vllm",
        vllm_importance_sampling_correction=False,
        report_to="none",
        logging_strategy="no",
        save_strategy="no",
        disable_tqdm=True,
    )
    lora = None
    if rank:
        lora = peft.LoraConfig(
            r=rank, lora_alpha=options["lora_alpha"], target_modules="all-linear"
        )
    replay = Replay(work, one_conversation=options["peer"] == "trl-chat")
    trainer = Trainer(
        model=options["model"],
        reward_funcs=lambda completions, **_: [random.random() for _ in completions],
        args=config,
        train_dataset=datasets.Dataset.from_dict({"prompt": ["unused"] * len(work)}),
        peft_config=lora,
        rollout_func=replay.rollout,
        callbacks=[replay],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    figures = {
        "steps": replay.steps,
        "trained_weights": trainer.get_num_trainable_parameters(),
        "devices": 1,
        "peak_bytes": None if on_cpu else torch.cuda.max_memory_allocated(),
        "microbatch_rows": microbatch,
        "versions": {each.__name__: each.__version__ for each in (trl, transformers, peft, torch)},
    }
    Path("figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:  # The parent process reports the interruption.
        sys.exit(130)
