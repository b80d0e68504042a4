"""The pure functions that `build` returns. The command line and `Run` train with these too."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from lamer_jax.algorithm import prompts as prompt_texts
from lamer_jax.algorithm import review, warm_start
from lamer_jax.algorithm.bound import BoundEnvironment, Environments
from lamer_jax.algorithm.hook_checks import check_advantage_shape
from lamer_jax.algorithm.placement import PlacedModel
from lamer_jax.algorithm.programs import Program, Runner, is_traced, shardings
from lamer_jax.algorithm.sharing import Parts
from lamer_jax.config import Config, SamplingConfig
from lamer_jax.config.overrides import with_overrides, with_settings
from lamer_jax.distributed import hosts
from lamer_jax.errors import LamerError
from lamer_jax.learn.update import TrainState
from lamer_jax.model.decoder import Decoder
from lamer_jax.rollout.trials import Trials
from lamer_jax.tasks import seeds

Metrics = dict[str, jax.Array]

_SPLITS = ("train", "validation", "test", "all")


class Algorithm:
    """The pure functions that roll out and train a model for one config.

    Create one with `build`. An `Algorithm` holds no weights: you pass the weights, random keys and
    trials to each function. For a JAX game, every function of arrays works under `jit`, `lax.scan`
    and `vmap`. The rollout of a text environment calls back to the host, so it does not work under
    `vmap`.

    The attribute `config` is the config, including any token limits that were measured at start-up.

    Many methods take an `environment`, which is a name in `train.mix` or `eval.suites`. Trials
    record their own environment, so you can usually leave the argument out. With a mix, you must
    pass it under `jit`.
    """

    def __init__(
        self,
        config: Config,
        model: PlacedModel,
        environments: Environments,
        runner: Runner,
        start: Program,
        rebuild: Callable[[Config], "Algorithm"],
        parts: Parts,
        follows_rate: bool,
        notes: list[str],
        warnings: list[str],
    ) -> None:
        """Use `build`."""
        self.config = config
        self.model = model
        self.environments = environments
        self.runner = runner
        games = " and ".join(env.name or env.config.env.name for env in environments.trained)
        self.title = f"{config.method} on {games}"
        self.follows_rate = follows_rate  # whether the optimizer does
        self.notes = notes  # on the limits that were measured
        self.warnings = warnings  # on the user's functions
        self._parts = parts  # Other algorithms can share these for as long as this one lives.
        self._start = start
        self._rebuild = rebuild
        self._for_other_splits: dict[Config, Algorithm] = {}

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The model's `transformers` tokenizer.

        For a model from scratch, it has one token for each symbol.
        """
        return self.model.source.tokenizer()

    def init_params(self, key: jax.Array) -> Decoder:
        """Returns the initial weights of `model.name`, before any warm start.

        `key` seeds the random weights of a model from scratch, or the LoRA factors.
        """
        key = seeds.derive(_typed(key), seeds.WEIGHTS)
        return self.model.source.initial(self.model.shapes.params, key)

    def init(self, key: jax.Array, params: Decoder | None = None) -> TrainState:
        """Returns the `TrainState` of step 0, with a new optimizer state.

        If you pass `params`, the state holds those weights. Otherwise it holds `init_params(key)`,
        after the warm start on a scripted player if the config has one.
        """
        if params is not None:
            state = self.runner.run(self._start.call(None, params.trained()))
            return state._replace(params=params)
        config = self.config
        reads_trials = any(env.config.train.warm_start.trials for env in self.environments.trained)
        if config.train.init_from or (config.warm_steps and reads_trials):
            raise LamerError(
                "train.init_from and train.warm_start.trials read from a workdir, but "
                "Algorithm.init never opens one. Take the initial state from "
                "lamer_jax.Run(config).state, or remove that key."
            )
        state = self.init(key, self.init_params(key))
        if not config.warm_steps:
            return state
        return self.init(
            key, warm_start.imitated(self.environments, state, _typed(key), config.warm_steps)
        )

    def rollout(
        self,
        params: Decoder,
        key: jax.Array,
        split: str = "train",
        step: Any = None,
        environment: str | None = None,
        check: bool = True,
    ) -> Trials:
        """Plays one batch, and returns its `Trials` with the axes [tasks, trials, steps].

        On the split "train", `key` and `step` determine the tasks and all sampling. If `key` is
        `jax.random.key(config.seed)`, the result is the batch that a run plays at that step. A mix
        uses the environment that is scheduled for `step`. Without a `step`, it draws an environment
        according to the weights in `train.mix`.

        On any other `split`, the result is the trials of an evaluation. There are `eval.tasks`
        tasks, which are the same for every key, and the sampling settings of `eval` apply.

        The method raises an error if many trials fail, or if a text was cut by a token limit that
        was chosen automatically. With `check=False`, it skips these checks and returns without
        waiting for the trials.
        """
        key = _typed(key)
        _check_split(split)
        if split == "train":
            env = self._to_train_on(environment, key, step)
            env.game.check_trainable()
            trials = self.runner.run(env.rollout_call(params, key, 0 if step is None else step))
        else:
            env = self._on_split(self.environments.named(environment), split)
            trials = _evaluation(env, params, key, 0 if step is None else step)
        if check and is_traced(trials):
            review.review_when_run(env, trials, _warn_of_failures)
        elif check:
            review.review(env, trials, _warn_of_failures)
        return trials

    def advantages(self, trials: Trials, environment: str | None = None) -> jax.Array:
        """Returns the advantages as a run computes them, float[tasks, trials, steps].

        Unlike `lamer_jax.advantages`, this method applies `credit.advantage_function`, and any
        settings that an environment of a mix overrides.
        """
        env = self._of_trials(trials, environment)
        return self.runner.run(env.advantages_call(trials))

    def loss(
        self,
        params: Decoder,
        trials: Trials,
        advantages: Any,
        reference: Decoder | None = None,
        environment: str | None = None,
    ) -> tuple[jax.Array, Metrics]:
        """Returns the loss and its metrics, treating the whole batch as one minibatch.

        Differentiate it with `jax.grad(algorithm.loss, has_aux=True)`. The gradient covers only the
        trained weights, and everything else counts as constant. If the loss has a KL term, pass
        `reference=state.reference`.
        """
        env = self._of_trials(trials, environment)
        advantages = self._checked(advantages, trials)
        if (reference is None) != (self.model.shapes.reference is None):
            raise LamerError(
                f"loss.kl_weight is {self.config.loss.kl_weight:g}. Pass reference=state.reference "
                "when loss.kl_weight is above 0, and leave reference out when it is 0."
            )
        reference = None if reference is None else reference.trained()
        microbatching = env.microbatching_for(trials, minibatch=trials.live[..., 0].size)
        inputs = params, trials, advantages, env.scalars, reference
        what = f"the loss, for {microbatching}"
        return self.runner.run(env.updates.loss.call(what, *inputs, microbatching=microbatching))

    def update(
        self,
        state: TrainState,
        trials: Trials,
        advantages: Any,
        environment: str | None = None,
        donate: bool = False,
    ) -> tuple[TrainState, Metrics]:
        """Trains on one batch, and returns the next state and scalar metrics.

        The batch is trained on one minibatch at a time. `advantages` is float[tasks, trials,
        steps]. To give each token its own advantage, pass an array with the shape of
        `trials.log_probs`.

        With `donate=True`, the update reuses the arrays of `state` instead of copying them. You
        must not use the old state afterwards.
        """
        env = self._of_trials(trials, environment)
        advantages = self._checked(advantages, trials)
        tasks, per_task, _ = trials.reward.shape
        minibatch = env.sizes.job.batches.minibatch_trials
        if tasks * per_task % minibatch:
            raise LamerError(
                f"The batch has {tasks * per_task} trials, which do not fill minibatches of "
                f"{minibatch}. Pass a number of trials that is a multiple of {minibatch}, or "
                "change train.minibatch_trials."
            )
        if not donate and not is_traced(state):
            state = _copy(state, self.model.shapes)
        microbatching = env.microbatching_for(trials)
        return self.runner.run(env.update_call(state, trials, advantages, microbatching))

    def log_probs(
        self,
        params: Decoder,
        trials: Trials,
        split: str = "train",
        environment: str | None = None,
    ) -> jax.Array:
        """Returns the log-probability of each reply token, in the shape of `trials.log_probs`.

        The reply mask and the sampling settings of `split` are applied. Entries past the end of a
        reply are 0. You can differentiate this function with `jax.grad`.
        """
        env = self._of_trials(trials, environment)
        _check_split(split)
        sampling: SamplingConfig = env.config.sampling
        if split != "train":
            sampling = env.config.eval.sampling
        microbatching = env.microbatching_for(trials, minibatch=trials.live[..., 0].size)
        what = f"the log-probabilities, for {microbatching}"
        static = {"microbatching": microbatching, "sampling": sampling}
        return self.runner.run(env.updates.log_probs.call(what, params, trials, **static))

    def logits(self, params: Decoder, tokens: Any) -> jax.Array:
        """Returns the model's logits after each token, float[..., length, vocab].

        `tokens` is int[..., length]. Each row is one sequence from its start, so put any padding on
        the right. No mask or temperature is applied.
        """
        tokens = tokens if is_traced(tokens) else np.asarray(tokens)
        vocab = self.model.arch.vocab
        if not tokens.ndim or not tokens.size or tokens.dtype.kind not in "iu":
            raise LamerError(
                "The tokens must be a non-empty array of integers with the shape [..., length]. "
                "Use algorithm.tokenizer to turn text into tokens."
            )
        if not is_traced(tokens) and not 0 <= tokens.min() <= tokens.max() < vocab:
            raise LamerError(f"The tokens must be ids from 0 to {vocab - 1}.")
        return _logits(params, tokens)

    def prompts(self, trials: Trials, environment: str | None = None) -> np.ndarray:
        """Returns each step's prompt without the chat template, str[tasks, trials, steps]."""
        env = self._of_trials(trials, environment)
        return prompt_texts.messages(env.dialogue, hosts.fetch(trials))

    def replies(self, trials: Trials, environment: str | None = None) -> np.ndarray:
        """Returns each step's reply, str[tasks, trials, steps]. It is empty for an unused step."""
        env = self._of_trials(trials, environment)
        return prompt_texts.replies(env.dialogue, hosts.fetch(trials))

    def with_prompts(self, trials: Trials, prompts: Any, environment: str | None = None) -> Trials:
        """Returns a copy of `trials` that has new prompts and the same replies.

        `prompts` has the form that the method `prompts` returns. Each prompt is treated as plain
        text, and may be longer than the config's limits. This method runs on the host. Under `jit`,
        use `Trials.with_prompts`, which takes token ids.
        """
        env = self._of_trials(trials, environment)
        limit = self.model.arch.max_positions
        ids = prompt_texts.encoded(env.dialogue, hosts.fetch(trials), prompts, limit)
        return trials.with_prompts(*ids)

    def close(self) -> None:
        """Stops the worker processes of text environments, as deleting the algorithm also does."""
        self.runner.cancel()
        for env in self.environments:
            env.close()
        for other in self._for_other_splits.values():
            other.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Algorithm of {self.title}>"

    def _checked(self, advantages: Any, trials: Trials) -> jax.Array:
        check_advantage_shape("The advantage", advantages, trials)
        if is_traced(advantages):
            return advantages
        everywhere = self.model.hardware.everywhere
        if isinstance(advantages, jax.Array) and advantages.sharding == everywhere:
            return advantages
        return jax.device_put(advantages, everywhere)

    def _to_train_on(self, name: str | None, key: jax.Array, step: Any) -> BoundEnvironment:
        environments, entries = self.environments, self.config.trained_entries
        if name is not None or len(entries) == 1:
            return environments.named(name)
        if step is not None and not is_traced(step):
            return environments.at(max(int(step), 1))
        if step is None and all(len(entry.weight) == 1 for entry in entries):
            weights = np.array([entry.weight_at(1) for entry in entries])
            drawn = jax.random.choice(key, len(entries), p=weights / weights.sum())
            if not is_traced(drawn):
                return environments[int(drawn)]
        raise self._which_environment()

    def _of_trials(self, trials: Trials, name: str | None) -> BoundEnvironment:
        if not isinstance(trials, Trials) or np.ndim(trials.reward) != 3:
            raise LamerError(
                "The trials must be `Trials` with the axes [tasks, trials, steps]. Pass the trials "
                "that rollout returns, or a slice of them along the task axis."
            )
        if name is not None or len(self.environments) == 1:
            return self.environments.named(name)
        if not is_traced(trials):
            return self.environments[int(hosts.fetch(trials.environment).max())]
        if len(self.environments.trained) == 1:
            return self.environments.named(None)
        raise self._which_environment()

    def _which_environment(self) -> LamerError:
        names = ", ".join(env.name for env in self.environments.trained)
        return LamerError(
            "train.mix has several environments, and this call cannot tell which one to use. Give "
            f"environment=, one of {names}. For a rollout outside `jit`, you can pass step= "
            "instead."
        )

    def _on_split(self, env: BoundEnvironment, split: str) -> BoundEnvironment:
        """An environment is opened for one held-out split, so another takes a second algorithm."""
        if env.config.eval.memory != "own":
            raise LamerError(
                f"eval.memory is {env.config.eval.memory}, but Algorithm.rollout can only show "
                "each trial its own memory. Set eval.memory to own."
            )
        if split == env.config.eval.split:
            return env
        same_mesh = {f"mesh.{axis}": size for axis, size in self.model.hardware.mesh.shape.items()}
        config = with_overrides(self.config, same_mesh)
        config = with_settings(config, {env.name: {"eval.split": split}})
        if config not in self._for_other_splits:
            with jax.core.eval_context():  # The caller may be tracing.
                self._for_other_splits[config] = self._rebuild(config)
        return self._for_other_splits[config].environments.named(env.name)


def _evaluation(env: BoundEnvironment, params: Decoder, key: jax.Array, step: Any) -> Trials:
    """Returns all batches of an evaluation, joined into [tasks, trials, steps]."""
    config = env.config.eval

    def batch(first: Any) -> Trials:
        return env.play_evaluation(params, key, step, first)[0]

    firsts = np.arange(0, config.trials, env.eval_batch, dtype=np.int32)
    if is_traced((params, key, step)):
        batches = jax.lax.map(batch, firsts)
    else:
        batches = jax.tree.map(lambda *each: jnp.stack(each), *map(batch, firsts))

    def by_task(x: jax.Array) -> jax.Array:
        played = x.reshape(-1, *x.shape[3:])[: config.trials]
        return played.reshape(config.tasks, config.trials_per_task, *x.shape[3:])

    return jax.tree.map(by_task, batches)


@jax.jit
def _logits(params: Decoder, tokens: jax.Array) -> jax.Array:
    rows = tokens.reshape(-1, tokens.shape[-1])
    hidden, _ = params(rows, jnp.broadcast_to(jnp.arange(rows.shape[1]), rows.shape))
    return params.head.logits(hidden).reshape(*tokens.shape, -1)


def _copy(state: TrainState, shapes: TrainState) -> TrainState:
    """Returns a copy for the update to take over, so that the caller's state stays."""
    return jax.device_put(state, shardings(shapes), may_alias=False)


def _check_split(split: str) -> None:
    if split not in _SPLITS:
        raise LamerError(f"There is no split {split!r}. Choose from {', '.join(_SPLITS)}.")


def _typed(key: Any) -> jax.Array:
    """Takes the keys of both `jax.random.key` and `jax.random.PRNGKey`."""
    if getattr(key, "shape", None) == (2,) and key.dtype == np.uint32:
        return jax.random.wrap_key_data(key)
    if getattr(key, "shape", None) != () or not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        raise LamerError(
            f"{key!r:.60} is not one random key. Pass a key such as jax.random.key(seed)."
        )
    return key


def _warn_of_failures(causes: list[str]) -> None:
    warnings.warn(f"{len(causes)} trial(s) failed. The last error was:\n{causes[-1]}", stacklevel=1)
