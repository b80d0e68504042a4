"""The rules of one trial: attempts, turns and reflections. No model, and no batch."""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from envs_jax.splits import mix
from lamer_jax.text.dialogue import Dialogue
from lamer_jax.text.ids import Ids
from lamer_jax.text.prompt import History

T = TypeVar("T")


class Progress(NamedTuple):
    """Where a trial stands, between two steps."""

    start: Any  # the game's state at the start of every attempt
    state: Any
    history: History
    attempt: jax.Array  # a reflection belongs to the attempt that follows it
    reflection: jax.Array  # bool: the next step is one
    step: jax.Array  # how many steps there have been
    done: jax.Array


def select(condition: jax.Array, a: T, b: T) -> T:
    """`where` over pytrees whose leaves' leading axes are those of `condition`."""

    def leaf(x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, x.ndim)), x, y)

    return jax.tree.map(leaf, a, b)


def begin(dialogue: Dialogue, start: Any) -> Progress:
    history = dialogue.prompt.new_history(dialogue.observation(start))
    zero, no = jnp.int32(0), jnp.array(False)
    return Progress(start, start, history, attempt=zero, reflection=no, step=zero, done=no)


def prompt(dialogue: Dialogue, progress: Progress) -> tuple[Ids, jax.Array]:
    """The next step's prompt, and how many tokens of history it had to drop."""
    shown = progress.attempt - progress.reflection
    return dialogue.prompt(progress.history, shown, progress.reflection)


def anchor(dialogue: Dialogue, progress: Progress) -> jax.Array:
    """uint32[2]: 64 bits of hash of the bare observation. All reflections share one anchor."""
    seen = dialogue.text.observe(progress.state).astype(jnp.uint32)
    salts = mix(jnp.arange(1, 2 * len(seen) + 1, dtype=jnp.uint32)).reshape(2, -1)
    return jnp.where(progress.reflection, 0, mix(seen + salts).sum(-1))


def advance(
    dialogue: Dialogue, progress: Progress, reply: Ids, states: jax.Array, outcome: jax.Array
) -> tuple[Progress, jax.Array, jax.Array]:
    """Applies a finished reply. Returns the new progress, the reward, and whether it won."""
    after, reward, won = _play(dialogue, progress, outcome)
    if dialogue.trial.reflects:
        after = select(
            progress.reflection, _reflect(dialogue, progress, reply, states, outcome), after
        )
    played = ~progress.reflection
    return after._replace(step=progress.step + 1), jnp.where(played, reward, 0), won & played


def _play(
    dialogue: Dialogue, progress: Progress, action: jax.Array
) -> tuple[Progress, jax.Array, jax.Array]:
    trial, history, attempt = dialogue.trial, progress.history, progress.attempt
    state, reward = dialogue.text.act(progress.state, action)
    turn = history.turns[attempt]
    history = history._replace(
        actions=history.actions.put((attempt, turn), dialogue.action(action, state)),
        observations=history.observations.put((attempt, turn), dialogue.observation(state)),
        turns=history.turns.at[attempt].add(1),
    )
    ended = state.done | (turn + 1 == trial.turns)
    done = state.won | (ended & (attempt + 1 == trial.attempts))
    again = ended & ~done
    progress = progress._replace(
        state=select(ended, progress.start, state),
        history=history,
        attempt=attempt + again,
        reflection=again & trial.reflects,
        done=done,
    )
    return progress, reward, state.won


def _reflect(
    dialogue: Dialogue, progress: Progress, reply: Ids, states: jax.Array, outcome: jax.Array
) -> Progress:
    remark = dialogue.cut_remark(reply, states)
    remark = select(outcome >= 0, remark, Ids.empty(len(remark.tokens)))
    remarks = progress.history.remarks.put((progress.attempt - 1,), remark)
    history = progress.history._replace(remarks=remarks)
    return progress._replace(history=history, reflection=jnp.array(False))
