"""The checks of a user's functions, which the table in `config/hooks.py` names.

A function `checked_*` takes the name of the user's function, its result and its first argument, and
returns the result. A function `try_*` takes the name, the function and its section of the config.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from envs_jax.entries import find
from lamer_jax.config import CreditConfig, LossConfig, OptimConfig, TrainConfig
from lamer_jax.errors import LamerError, blamed, first_line
from lamer_jax.learn.loss import Metrics, ReplyTokens
from lamer_jax.learn.objective import needs_whole_replies
from lamer_jax.learn.optimizer import Optimizer
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.weights import named_leaves
from lamer_jax.rollout.trials import Trials
from lamer_jax.tasks.plugins import form, program_digest, takes

_OF_ADAMW = ("weight_decay", "beta1", "beta2")


class Findings(NamedTuple):
    """What trying a function has shown."""

    # A digest of what it computes now. Its source would miss a global that a notebook has changed.
    program: str = ""
    warnings: tuple[str, ...] = ()
    follows_rate: bool = True  # An optimizer may ignore the rate that it is given at each step.


def checked_advantages(entry: str, result: Any, trials: Trials) -> jax.Array:
    """Refuses advantages that would broadcast, and gives unused steps 0."""
    check_advantage_shape(entry, result, trials)
    live = trials.live if result.ndim == trials.live.ndim else trials.reply_mask
    return jnp.where(live, result, 0).astype(jnp.float32)


def check_advantage_shape(source: str, advantages: Any, trials: Trials) -> None:
    """Raises an error unless there is one advantage for each step, or for each reply token."""
    if _shape(advantages) not in (trials.reward.shape, trials.log_probs.shape):
        raise LamerError(
            f"{source} must be an array of shape {trials.reward.shape}, [tasks, trials, steps], "
            f"and not {_shape(advantages)}. Give one advantage for each step, or one for each "
            f"token in the shape of trials.log_probs, {trials.log_probs.shape}."
        )


def try_advantages(entry: str, function: Callable, config: CreditConfig, like: Trials) -> Findings:
    """Tries an advantage function on a batch in which all trials earn 0.

    A result that is not finite is no error, as the run may never meet such a batch, and skips a
    minibatch that has one.
    """

    @jax.jit
    def is_finite_on_ties() -> jax.Array:
        trials = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)
        lengths = trials.reply_length.at[..., 0].set(1)
        trials = trials._replace(prompt_length=lengths, reply_length=lengths, valid=lengths > 0)
        return jnp.isfinite(function(trials, config)).all()

    findings = Findings(program_digest(lambda trials: function(trials, config), like))
    if is_finite_on_ties():
        return findings
    warning = (
        f"Warning: {entry} is not finite when every trial has a reward of 0, so such minibatches "
        "will be skipped. Check the function for a division by zero."
    )
    return findings._replace(warnings=(warning,))


def checked_filter(entry: str, kept: Any, trials: Trials) -> jax.Array:
    """Refuses anything but bool[tasks]."""
    tasks = len(trials.reward)
    if _shape(kept) != (tasks,) or kept.dtype != bool:
        raise LamerError(
            f"train.filter: {entry} must return bool[{tasks}], one for each task, and not "
            f"{form(kept)}. Return True for each task whose group of trials should be kept."
        )
    return jnp.asarray(kept)


def try_filter(entry: str, function: Callable, config: TrainConfig, like: Trials) -> Findings:
    """Traces a filter on the shapes of a batch."""
    return Findings(program_digest(lambda trials: function(trials, config), like))


def checked_loss(entry: str, result: Any, tokens: ReplyTokens) -> tuple[jax.Array, Metrics]:
    """Refuses values that are not [tokens], and gives the metrics the prefix `loss/`."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise LamerError(
            f"loss.function: {entry} must return each token's loss and a dictionary of "
            "metrics, which may be empty."
        )
    loss, metrics = result
    for name, value in [("loss", loss), *metrics.items()]:
        if _shape(value) != tokens.mask.shape:
            raise LamerError(
                f"loss.function: {entry} gives {form(value)} as its {name}, but the shape must be "
                "[tokens]. Return one value for each token, and leave the averaging to the run."
            )
    return loss, {f"loss/{name}": jnp.asarray(value) for name, value in metrics.items()}


def try_loss(entry: str, function: Callable, config: LossConfig) -> Findings:
    """Checks that a reply's loss is finite, and the same whatever the reply is packed with."""
    tokens = _some_replies()

    def loss(tokens: ReplyTokens) -> tuple[jax.Array, Metrics]:
        return function(tokens, config)

    def loss_and_gradient(tokens: ReplyTokens) -> jax.Array:
        """Returns float[2, tokens]."""

        def total(log_prob: jax.Array) -> tuple[jax.Array, jax.Array]:
            each = jnp.where(tokens.mask, loss(tokens._replace(log_prob=log_prob))[0], 0)
            return each.sum(dtype=jnp.float32), each

        slope, each = jax.grad(total, has_aux=True)(tokens.log_prob)
        return jnp.where(tokens.mask, jnp.stack([each, slope]), 0)

    def alone(own: jax.Array) -> jax.Array:
        padded = jax.tree.map(lambda x: jnp.pad(jnp.where(own, x, x.dtype.type(0)), 3), tokens)
        return loss_and_gradient(padded)[:, 3:-3]

    with blamed(entry, "loss.function"):
        units = tokens.reply if needs_whole_replies(loss) else np.arange(len(tokens.mask))
        together = np.asarray(jax.jit(loss_and_gradient)(tokens))
        apart = np.asarray(jax.jit(jax.vmap(alone))(units == np.unique(units)[:, None])).sum(0)
    for what, values in zip(("loss", "gradient"), together, strict=True):
        if not np.isfinite(values).all():
            i = np.isfinite(values).argmin()
            raise LamerError(
                f"loss.function: the {what} of {entry} is not finite where log_prob is "
                f"{tokens.log_prob[i]:g}, old_log_prob {tokens.old_log_prob[i]:g} and advantage "
                f"{tokens.advantage[i]:g}. Check the function for a division by zero, and for a "
                "root or logarithm of a number that is not positive."
            )
    if not together[1].any():
        raise LamerError(
            f"loss.function: {entry} has no gradient. Make the loss depend on tokens.log_prob."
        )
    if not np.allclose(together, apart, rtol=1e-3, atol=1e-4 * np.abs(together).max()):
        raise LamerError(
            f"loss.function: {entry} lets a reply's loss depend on other replies, so its gradient "
            "would change with the microbatch. Leave the averaging to loss.aggregation. To compare "
            "replies, use credit.advantage_function. To average within one reply, use "
            "tokens.reply_mean."
        )
    return Findings(program_digest(lambda x: (loss(x), loss_and_gradient(x)), tokens))


def checked_optimizer(entry: str, result: Any, rate: jax.Array) -> optax.GradientTransformation:
    """Refuses anything but a transformation of optax."""
    if not isinstance(result, optax.GradientTransformation):
        raise LamerError(
            f"optim.function: {entry} must return an optax GradientTransformation, and not "
            f"{form(result)}."
        )
    return result


def try_optimizer(entry: str, function: Callable, config: OptimConfig, like: Decoder) -> Findings:
    """Traces an optimizer on the shapes of the trained weights, and runs it on small ones."""
    if takes(find(entry), 1):
        _refuse_the_keys_of_adamw(entry, config)
    optimizer, rate = Optimizer(config, function), jnp.float32(config.learning_rate or 1e-3)

    def two_updates(weights: Any, rate: jax.Array) -> jax.Array:
        """The first has no gradient, as in a minibatch with no advantage."""
        now = first = weights, optimizer.init(weights)
        for grads in (optax.tree.zeros_like(weights), weights):
            now = optimizer.apply(now[0], grads, now[1], rate, jnp.float32(1))
            if jax.tree.map(form, now) != jax.tree.map(form, first):
                raise LamerError(
                    f"optim.function: an update of {entry} must keep the shapes and types of the "
                    "weights and of its state."
                )
        return jnp.concatenate([w.ravel() for w in jax.tree.leaves(now[0])])

    rng, shapes = np.random.default_rng(0), named_leaves(like)
    small = {n: rng.normal(0, 0.01, np.minimum(w.shape, 4)).astype("f") for n, w in shapes.items()}
    try:
        program = program_digest(two_updates, shapes, rate)
        run = jax.jit(two_updates)
        moved, further = (np.asarray(run(small, each)) for each in (rate, 1000 * rate))
    except LamerError:
        raise
    except Exception as error:  # The user's code, or optax at what that has asked of it.
        raise LamerError(
            f"optim.function: an update of {entry} raised {type(error).__name__}: "
            f"{first_line(error)}. The update is given the gradients and the weights, both keyed "
            "by name, and the loss as the argument `value`."
        ) from error
    if not np.isfinite(moved).all():
        raise LamerError(
            f"optim.function: {entry} makes weights that are not finite when the gradient is 0 or "
            "small. Check it for a division by zero."
        )
    if (moved != further).any():
        return Findings(program)
    warning = (
        f"{entry} does not follow the learning rate that it is given at each step. The run "
        "therefore has no warm-up or decay, and logs train/learning_rate as null."
    )
    return Findings(program, (warning,), follows_rate=False)


def checked_callback(entry: str, result: Any, metrics: Any) -> dict[str, float]:
    """Returns a callback's numbers under the prefix `callback/`, and refuses anything else."""
    try:
        figures = {} if result is None else {k: np.asarray(v) for k, v in result.items()}
        if all(x.shape == () and x.dtype.kind not in "OSUc" for x in figures.values()):
            return {f"callback/{name}": float(value) for name, value in figures.items()}
    except (AttributeError, ValueError):
        pass
    raise LamerError(
        f"train.callback has returned {repr(result)[:80]}. Return None or a dictionary of numbers, "
        'such as {"stop": True}.'
    )


def _refuse_the_keys_of_adamw(entry: str, config: OptimConfig) -> None:
    """A function that takes the rate alone, as optax's own do, is not given the config."""
    for key in _OF_ADAMW:
        if getattr(config, key) != OptimConfig.model_fields[key].default:
            raise LamerError(
                f"optim.{key} has no effect on {entry}, which is given only the learning rate. "
                "Remove it, or set optim.function to your own function of (rate, optim) that uses "
                "it."
            )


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


def _shape(value: Any) -> Any:
    return getattr(value, "shape", type(value).__name__)
