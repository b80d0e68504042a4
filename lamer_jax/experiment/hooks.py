"""The functions that a config names, built in or the user's. A user's are tried at start-up."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from envs_jax.entries import find
from lamer_jax.config import CreditConfig, LossConfig, OptimConfig, TrainConfig
from lamer_jax.errors import LamerError, blamed, first_line
from lamer_jax.learn import filters, loss
from lamer_jax.learn.advantages import advantages
from lamer_jax.learn.loss import Metrics, ReplyTokens
from lamer_jax.learn.objective import LossFunction, needs_whole_replies
from lamer_jax.learn.optimizer import Optimizer
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.weights import named_leaves
from lamer_jax.rollout.trials import Trials

_OF_ADAMW = ("weight_decay", "beta1", "beta2")


def users(key: str, given: str | Callable[..., Any], *parameters: str) -> Callable[..., Any]:
    """A function, or the one of that name. What it raises becomes one line that says where."""
    entry = given if isinstance(given, str) else getattr(given, "__name__", repr(given))
    with blamed(entry, key):
        function = find(given) if isinstance(given, str) else given
    if not _takes(function, len(parameters)):
        raise LamerError(f"{key}: {entry} must be a function of ({', '.join(parameters)}).")

    def call(*args: Any) -> Any:
        with blamed(entry, key):
            return function(*args)

    return call


def advantage_function(config: CreditConfig) -> Callable[[Trials], jax.Array]:
    """The config's estimator, or the function that it names."""
    if (entry := config.advantage_function) is None:
        return functools.partial(advantages, config=config)
    function = users("credit.advantage_function", entry, "trials", "credit")
    return lambda trials: as_advantage(function(trials, config), trials, entry)


def as_advantage(advantage: Any, trials: Trials, source: str) -> jax.Array:
    """Refuses what would broadcast, and gives unused steps 0."""
    if (shape := _shape(advantage)) != trials.reward.shape:
        raise LamerError(
            f"{source} must be an array of shape {trials.reward.shape}, [tasks, trials, steps], "
            f"and not {shape}. Give each step its advantage."
        )
    return jnp.where(trials.live, advantage, 0).astype(jnp.float32)


def advantage_warnings(config: CreditConfig, like: Trials) -> Iterator[str]:
    """No refusal, as the run may never meet such a batch, and skips a minibatch that does."""

    @jax.jit
    def on_ties() -> jax.Array:
        trials = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)
        lengths = trials.reply_length.at[..., 0].set(1)
        trials = trials._replace(prompt_length=lengths, reply_length=lengths, valid=lengths > 0)
        return jnp.isfinite(advantage_function(config)(trials)).all()

    if config.advantage_function and not on_ties():
        yield (
            f"Warning: {config.advantage_function} is not finite where all trials earn 0. Such "
            "minibatches will be skipped: guard its divisions."
        )


def group_filter(config: TrainConfig) -> Callable[[Trials], jax.Array] | None:
    if (entry := config.filter) is None:
        return None
    function = filters.FUNCTIONS.get(entry) or users("train.filter", entry, "trials", "train")

    def checked(trials: Trials) -> jax.Array:
        kept, tasks = function(trials, config), len(trials.reward)
        if _shape(kept) != (tasks,) or kept.dtype != bool:
            raise LamerError(
                f"train.filter: {entry} must return bool[{tasks}], one for each task, and not "
                f"{_form(kept)}. Say which groups to keep."
            )
        return jnp.asarray(kept)

    return checked


def loss_function(config: LossConfig) -> LossFunction:
    """A user's metrics get the prefix `loss/`."""
    if (entry := config.function) in loss.FUNCTIONS:
        return functools.partial(loss.FUNCTIONS[entry], config=config)
    function = users("loss.function", entry, "tokens", "loss")

    def checked(tokens: ReplyTokens) -> tuple[jax.Array, Metrics]:
        found = function(tokens, config)
        if not (isinstance(found, tuple) and len(found) == 2 and isinstance(found[1], Mapping)):
            raise LamerError(
                f"loss.function: {entry} must return each token's loss and a dictionary of "
                "metrics, which may be empty."
            )
        for name, value in [("loss", found[0]), *found[1].items()]:
            if _shape(value) != tokens.mask.shape:
                raise LamerError(
                    f"loss.function: {entry} gives {_form(value)} as its {name}, and must give "
                    "[tokens]. Return a value for each token: the run takes the means."
                )
        return found[0], {f"loss/{name}": jnp.asarray(x) for name, x in found[1].items()}

    return checked


def check_loss(config: LossConfig) -> None:
    """Its result for a reply must be finite, and the same whatever it is packed with."""
    if (entry := config.function) in loss.FUNCTIONS:
        return
    function, tokens = loss_function(config), _some_replies()

    def results(tokens: ReplyTokens) -> jax.Array:
        """[loss and gradient, tokens]"""

        def total(log_prob: jax.Array) -> tuple[jax.Array, jax.Array]:
            each = jnp.where(tokens.mask, function(tokens._replace(log_prob=log_prob))[0], 0)
            return each.sum(dtype=jnp.float32), each

        slope, each = jax.grad(total, has_aux=True)(tokens.log_prob)
        return jnp.where(tokens.mask, jnp.stack([each, slope]), 0)

    def alone(own: jax.Array) -> jax.Array:
        padded = jax.tree.map(lambda x: jnp.pad(jnp.where(own, x, x.dtype.type(0)), 3), tokens)
        return results(padded)[:, 3:-3]

    with blamed(entry, "loss.function"):
        units = tokens.reply if needs_whole_replies(function) else np.arange(len(tokens.mask))
        together = np.asarray(jax.jit(results)(tokens))
        apart = np.asarray(jax.jit(jax.vmap(alone))(units == np.unique(units)[:, None])).sum(0)
    for what, values in zip(("loss", "gradient"), together, strict=True):
        for i in np.flatnonzero(~np.isfinite(values))[:1]:
            raise LamerError(
                f"loss.function: the {what} of {entry} is not finite where log_prob is "
                f"{tokens.log_prob[i]:g}, old_log_prob {tokens.old_log_prob[i]:g} and advantage "
                f"{tokens.advantage[i]:g}. Guard its divisions, roots and logarithms."
            )
    if not together[1].any():
        raise LamerError(f"loss.function: {entry} has no gradient. Make it depend on log_prob.")
    if not np.allclose(together, apart, rtol=1e-3, atol=1e-4 * np.abs(together).max()):
        raise LamerError(
            f"loss.function: {entry} lets a reply's loss depend on other replies, so its gradient "
            "would change with the microbatch. Leave the average to loss.aggregation, compare "
            "replies in credit.advantage_function, and use tokens.reply_mean within one."
        )


def optimizer(config: OptimConfig) -> Optimizer:
    """A function that takes the rate alone, as optax's own do, is not given the config."""
    if (entry := config.function) == "adamw":
        return Optimizer(config)
    with blamed(entry, "optim.function"):
        rate_alone = _takes(find(entry), 1)
    for key in _OF_ADAMW if rate_alone else ():
        if getattr(config, key) != OptimConfig.model_fields[key].default:
            raise LamerError(
                f"optim.{key} has no effect on {entry}, which gets the learning rate alone. "
                "Remove it, or pass it on in a function of (rate, optim)."
            )
    function = users("optim.function", entry, *("rate", "optim")[: 2 - rate_alone])

    def checked(*args: Any) -> optax.GradientTransformation:
        found = function(*args[: 2 - rate_alone])
        if not isinstance(found, optax.GradientTransformation):
            raise LamerError(
                f"optim.function: {entry} must return an optax GradientTransformation, and not "
                f"{_form(found)}."
            )
        return found

    return Optimizer(config, checked)


def check_optimizer(optimizer: Optimizer, weights: Decoder) -> bool:
    """Traces it on the shapes of `weights`, and runs it on small ones.

    Returns whether it follows the rate that it is given at each step.
    """
    entry = optimizer.config.function
    if entry == "adamw":
        return True
    rate = jnp.float32(optimizer.config.learning_rate or 1e-3)

    def two_updates(weights: Any, rate: jax.Array) -> jax.Array:
        """First with no gradient, as in a minibatch with no advantage."""
        now = first = weights, optimizer.init(weights)
        for grads in (optax.tree.zeros_like(weights), weights):
            now = optimizer.apply(now[0], grads, now[1], rate, jnp.float32(1))
            if jax.tree.map(_form, now) != jax.tree.map(_form, first):
                raise LamerError(
                    f"optim.function: an update of {entry} must keep the shapes and types of the "
                    "weights and of its state."
                )
        return jnp.concatenate([w.ravel() for w in jax.tree.leaves(now[0])])

    rng, shapes = np.random.default_rng(0), named_leaves(weights)
    small = {n: rng.normal(0, 0.01, np.minimum(w.shape, 4)).astype("f") for n, w in shapes.items()}
    try:
        jax.eval_shape(two_updates, shapes, rate)
        run = jax.jit(two_updates)
        moved, further = (np.asarray(run(small, each)) for each in (rate, 1000 * rate))
    except LamerError:
        raise
    except Exception as error:  # The user's code, or optax at what that has asked of it.
        raise LamerError(
            f"optim.function: an update of {entry} raised {type(error).__name__}: "
            f"{first_line(error)}. It gets gradients and weights by name, and `value`, the loss."
        ) from error
    if not np.isfinite(moved).all():
        raise LamerError(
            f"optim.function: {entry} makes weights that are not finite, from a gradient of 0 or "
            "a small one. Guard its divisions."
        )
    return bool((moved != further).any())


def _some_replies() -> ReplyTokens:
    """With forced tokens, advantages of 0, ratios at and far from 1, and prompts in between."""
    rng, lengths = np.random.default_rng(0), [3, 1, 5, 2, 4, 6, 2, 7]
    reply = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    old = -rng.exponential(2, len(reply)) * (rng.random(len(reply)) > 0.2)
    spread = np.array([0, 0.05, 0.5, 0, 2, 1e-4, 0.3, 1])[reply] * (old != 0)
    new = np.minimum(old + spread * rng.normal(size=len(reply)), 0)
    advantage = np.array([1.5, -0.5, 0, -2, 3, 0.2, 0, -1])[reply]
    at = np.cumsum(lengths)[::2]
    fields = [np.insert(x.astype(np.float32), at, 0) for x in (new, old, advantage)]
    return ReplyTokens._make(
        [*fields, np.insert(reply >= 0, at, 0), np.insert(reply, at, reply[at - 1])]
    )


def _takes(function: Any, arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except TypeError:
        return False
    return True


def _shape(value: Any) -> Any:
    return getattr(value, "shape", type(value).__name__)


def _form(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if hasattr(value, "dtype") else type(value).__name__
