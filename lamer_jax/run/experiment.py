"""Turns a config into a model, a dialogue and the compiled programs."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from envs_jax import Split
from lamer_jax.config import Config, SamplingConfig
from lamer_jax.errors import LamerError
from lamer_jax.learn.advantages import advantages
from lamer_jax.learn.update import Learner, update
from lamer_jax.model.architecture import Architecture, read_architecture, read_end_tokens
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.files import ModelFiles
from lamer_jax.model.weights import abstract_decoder, load_decoder
from lamer_jax.rollout.loop import rollout
from lamer_jax.rollout.trials import Trials
from lamer_jax.run import games
from lamer_jax.text.dialogue import Dialogue, symbolic_vocabulary
from lamer_jax.text.vocabulary import pretrained

# Every key is folded from a seed, one of these streams, and then (step, task, trial).
_WEIGHTS, _TRAIN_TASKS, _TRAIN_TRIALS, _EVAL_TASKS, _EVAL_TRIALS = range(5)
_MAX_BATCH_TOKENS = 2**30  # indices into a batch's tokens are int32


class Experiment:
    """Checks all that can be checked without the weights. Programs compile on first use."""

    def __init__(self, config: Config) -> None:
        self.config = config
        text = games.text_game(config)
        self._files = None if config.model.from_scratch else ModelFiles.find(config.model.name)
        if self._files is None:
            vocabulary = symbolic_vocabulary(text, config.trial)
            self.arch = _scratch_architecture(config, len(vocabulary.spellings))
        else:
            folder = self._files.folder
            self.arch = read_architecture(folder)
            vocabulary = pretrained(folder, self.arch.vocab, read_end_tokens(folder))
        self.dialogue = Dialogue(text, vocabulary, config)
        self.eval_batch = min(config.eval.tasks, max(config.train.trials, config.rollout.lanes))
        self._check_sizes()

        self.dtype: str = config.model.dtype
        if self.dtype == "auto":
            self.dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
        self.train_rollout = jax.jit(self._train_rollout)
        self.eval_rollout = jax.jit(self._eval_rollout)
        self.learn = jax.jit(self._learn, donate_argnums=0)

    def digests(self) -> dict[str, str]:
        """Of what decides a run's meaning but is not in its config."""
        inputs: dict[str, Any] = {"levels": getattr(self.dialogue.text.game, "boards", None)}
        if self.config.model.from_scratch:
            inputs["vocabulary"] = b"\0".join(self.dialogue.vocabulary.spellings)
        return {k: hashlib.sha256(v).hexdigest() for k, v in inputs.items() if v is not None}

    def initial_model(self) -> Decoder:
        if self._files is not None:
            return load_decoder(self.arch, self._files.weights(), self.dtype)
        key = _key(self.config.seed, _WEIGHTS)
        return jax.jit(lambda key: Decoder(self.arch, nnx.Rngs(key), self.dtype))(key)

    def abstract_learner(self) -> Learner:
        return jax.eval_shape(Learner.start, abstract_decoder(self.arch, self.dtype))

    def _train_rollout(self, model: Decoder, step: jax.Array) -> Trials:
        config = self.config
        tasks, trials = np.arange(config.train.tasks), np.arange(config.train.trials_per_task)
        task_keys = _fold(_key(config.seed, _TRAIN_TASKS, step), tasks)
        trial_keys = _fold(_fold(_key(config.seed, _TRAIN_TRIALS, step), tasks), trials)
        return self._rollout("train", config.sampling)(model, task_keys, trial_keys)

    def _eval_rollout(self, model: Decoder, step: jax.Array, first_task: jax.Array) -> Trials:
        """One trial on each of `eval_batch` tasks, which are the same for every seed and step."""
        config = self.config
        tasks = first_task + np.arange(self.eval_batch)
        task_keys = _fold(_key(config.eval.task_seed, _EVAL_TASKS), tasks)
        trial_keys = _fold(_key(config.seed, _EVAL_TRIALS, step), tasks)[:, None]
        return self._rollout(config.eval.split, config.eval.sampling)(model, task_keys, trial_keys)

    def _rollout(self, split: Split, sampling: SamplingConfig) -> Callable[..., Trials]:
        settings = {"split": split, "sampling": sampling, "config": self.config.rollout}
        return functools.partial(rollout, dialogue=self.dialogue, **settings)  # type: ignore[arg-type]

    def _learn(
        self, learner: Learner, trials: Trials, step: jax.Array
    ) -> tuple[Learner, dict[str, jax.Array], jax.Array]:
        advantage = advantages(trials, self.config.credit)
        learner, metrics = update(
            learner, trials, advantage, step, grammar=self.dialogue.grammar, config=self.config
        )
        return learner, metrics, advantage

    def _check_sizes(self) -> None:
        context, limit = self.dialogue.max_context, self.arch.max_positions
        if limit is not None and context > limit:
            raise LamerError(
                f"A prompt and its reply can reach {context} tokens, but the model takes {limit}. "
                "Lower prompt.max_tokens, reply.max_tokens or reply.reflection_tokens."
            )
        trials = max(self.config.train.trials, self.eval_batch)
        if (tokens := trials * self.config.trial.max_steps * context) > _MAX_BATCH_TOKENS:
            raise LamerError(
                f"A batch can hold {tokens:,} tokens, and the limit is {_MAX_BATCH_TOKENS:,}. "
                "Lower train.tasks, train.trials_per_task, trial.turns or the token limits."
            )


def _scratch_architecture(config: Config, vocab: int) -> Architecture:
    shape = config.model.scratch
    return Architecture(
        vocab=vocab,
        width=shape.width,
        layers=shape.layers,
        heads=shape.heads,
        kv_heads=shape.heads,
        head_size=shape.width // shape.heads,
        mlp=shape.mlp,
    )


def _key(seed: int, *path: int | jax.Array) -> jax.Array:
    return functools.reduce(jax.random.fold_in, path, jax.random.key(np.uint32(seed)))


def _fold(keys: jax.Array, numbers: np.ndarray | jax.Array) -> jax.Array:
    """Adds an axis to `keys`, with a key for each number."""
    fold = jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)), (0, None))
    return fold(keys.ravel(), numbers).reshape(*keys.shape, len(numbers))
