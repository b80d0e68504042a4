"""Tunix's side of a comparison: its `GRPOLearner` repeats the work in `work.json`.

It runs as a script in its own process, in a folder with that file and `options.json`, and writes
`figures.json`. It imports nothing of ours, so it can run in an environment of its own.
"""

import importlib.metadata
import json
import math
import random
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import qwix
from flax import nnx
from tunix.rl import rl_cluster
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout import base_rollout

Trial = list[dict[str, Any]]  # its replies; see `our_side._replies`
_GROUP = 2  # The groups decide only the advantages. The smallest allow any size of microbatch.


class Ids:
    """A tokenizer for texts that list their ids, so that Tunix gets exactly our prompts."""

    def encode(self, text: str) -> list[int]:
        return [int(word) for word in text.split()]

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join(map(str, ids))

    def pad_id(self) -> int:
        return 0

    def eos_id(self) -> int:
        return -1  # No reply ends early.

    bos_id = pad_id  # Tunix adds no first token whose id is 0.


class Replay(rl_cluster.RLCluster):
    """A cluster that plays each step's trials, and records the step's work and its end."""

    def __init__(self, work: list[list[Trial]], **settings: Any) -> None:
        super().__init__(**settings)
        self.work = work
        self.steps: list[dict[str, Any]] = []
        # Tunix compiles its sampler for each length, so there is one for each kind of reply.
        self.longest = {False: 0, True: 0}
        for reply in _all_replies(work):
            kind = reply["reflection"]
            self.longest[kind] = max(self.longest[kind], reply["length"])

    def generate(self, prompts: list[str], **_: Any) -> base_rollout.RolloutOutput:
        """Samples a turn at a time, and returns a row for each reply, filled up with empty ones."""
        self.end_step()
        trials = self.work[len(self.steps)]
        padded_prompts, replies = [], []
        for turn in range(max(map(len, trials))):
            playing = [trial[turn] for trial in trials if turn < len(trial)]
            texts = [Ids().decode(reply["prompt"]) for reply in playing]
            texts += texts[:1] * (len(trials) - len(texts))  # A smaller batch would be compiled.
            length = max(self.longest[reply["reflection"]] for reply in playing)
            output = super().generate(texts, max_generation_steps=length)
            for row, reply in enumerate(playing):
                padded_prompts.append(output.left_padded_prompt_tokens[row])
                replies.append(output.tokens[row][: reply["length"]])
        self.steps.append(
            {
                "replies": len(replies),
                "prompt_tokens": int(np.count_nonzero(padded_prompts)),
                "reply_tokens": sum(map(len, replies)),
                "updates": -self.actor_trainer.train_steps,
            }
        )
        filler = len(prompts) - len(replies)
        return base_rollout.RolloutOutput(
            text=[""] * len(prompts),
            tokens=replies + [replies[0][:0]] * filler,
            left_padded_prompt_tokens=np.stack(padded_prompts + padded_prompts[:1] * filler),
            logits=None,
            logprobs=None,
        )

    def end_step(self) -> None:
        """Waits for the latest step's update, if there is one, and notes the time."""
        if self.steps:
            jax.block_until_ready(nnx.state(self.actor_trainer.model, nnx.LoRAParam))
            self.steps[-1]["end"] = time.time()
            self.steps[-1]["updates"] += self.actor_trainer.train_steps


def _all_replies(work: list[list[Trial]]) -> list[dict[str, Any]]:
    return [reply for trials in work for trial in trials for reply in trial]


def _load_model(options: dict[str, Any], mesh: jax.sharding.Mesh) -> nnx.Module:
    """Returns the model as one of Tunix's own classes, with LoRA on all seven matrices."""
    stored = json.loads(Path(options["model"], "config.json").read_text())
    heads = stored["num_attention_heads"]
    shape = {
        "num_layers": stored["num_hidden_layers"],
        "vocab_size": stored["vocab_size"],
        "embed_dim": stored["hidden_size"],
        "hidden_dim": stored["intermediate_size"],
        "num_heads": heads,
        "head_dim": stored.get("head_dim") or stored["hidden_size"] // heads,
        "num_kv_heads": stored["num_key_value_heads"],
        "rope_theta": stored.get("rope_theta", 10_000),
        "norm_eps": stored.get("rms_norm_eps", 1e-6),
    }
    dtype = jax.numpy.dtype(options["dtype"])
    tied = stored.get("tie_word_embeddings", False)
    if stored["model_type"] == "llama":
        from tunix.models.llama3 import model, params

        shape |= {"weight_tying": tied}
    elif stored["model_type"] == "qwen3":
        from tunix.models.qwen3 import model, params

        shape |= {"use_tied_embedding": tied, "dtype": dtype, "param_dtype": dtype}
    else:
        raise SystemExit("error: The benchmark runs Tunix only on Llama and Qwen3. Leave it out.")
    remat = model.RematConfig.DECODER if options["remat"] else model.RematConfig.NONE
    config = model.ModelConfig(**shape, remat_config=remat)
    base = params.create_model_from_safe_tensors(options["model"], config, mesh, dtype)
    lora = qwix.LoraProvider(
        module_path=".*_proj", rank=options["lora_rank"], alpha=options["lora_alpha"]
    )
    return qwix.apply_lora_to_model(base, lora, **base.get_model_input(), rngs=nnx.Rngs(0))


def main() -> None:
    """Trains, and writes the figures."""
    options = json.loads(Path("options.json").read_text())
    work = json.loads(Path("work.json").read_text())
    longest_prompt = max(len(reply["prompt"]) for reply in _all_replies(work))
    longest_reply = max(reply["length"] for reply in _all_replies(work))
    longest = longest_prompt + longest_reply
    # Tunix counts all sizes in groups.
    groups = math.ceil(max(sum(map(len, trials)) for trials in work) / _GROUP)
    wanted = options["microbatch_tokens"] / longest / _GROUP
    microbatch = min(groups, 2 ** max(0, round(math.log2(wanted))))
    groups += -groups % microbatch

    mesh = jax.sharding.Mesh(np.array([jax.devices()]), ("fsdp", "tp"))
    adamw = optax.adamw(options["learning_rate"])
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optax.chain(optax.clip_by_global_norm(1.0), adamw),
            max_steps=len(work),
            eval_every_n_steps=len(work) + 1,
            mini_batch_size=groups,
            train_micro_batch_size=microbatch,
            rollout_micro_batch_size=groups,
            metrics_logging_options=None,  # With none, it starts no logger.
        ),
        rollout_config=base_rollout.RolloutConfig(
            max_prompt_length=longest_prompt,
            max_tokens_to_generate=longest_reply,
            kv_cache_size=longest,
            temperature=1.0,
        ),
    )
    with mesh:  # Tunix reads the mesh from this context.
        model = _load_model(options, mesh)
        cluster = Replay(work, actor=model, tokenizer=Ids(), cluster_config=config)
        learner = grpo_learner.GRPOLearner(
            cluster,
            grpo_learner.GRPOConfig(num_generations=_GROUP, beta=0.0),
            reward_fns=lambda prompts, **_: [random.random() for _ in prompts],
        )
        learner.train([{"prompts": np.array(["unused"] * groups)} for _ in work])
    cluster.end_step()
    packages = ("google-tunix", "qwix", "flax", "jax")
    figures = {
        "steps": cluster.steps,
        "trained_weights": sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.LoRAParam))),
        "devices": jax.device_count(),
        "peak_bytes": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
        "microbatch_rows": microbatch * _GROUP,
        "versions": {name: importlib.metadata.version(name) for name in packages},
    }
    Path("figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:  # The parent process reports the interruption.
        sys.exit(130)
