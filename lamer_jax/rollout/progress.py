"""The rules of one trial: attempts, turns and reflections. No model, and no batch."""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from lamer_jax.config import TrialConfig
from lamer_jax.text.dialogue import Dialogue, Info, Turn
from lamer_jax.text.ids import Ids, fingerprint
from lamer_jax.text.prompt import History, Memory, Page

T = TypeVar("T")


class MemoryOverride(NamedTuple):
    """A memory of earlier attempts that a trial is shown in place of its own, if it is `used`."""

    memory: Memory
    used: jax.Array


class Progress(NamedTuple):
    """Where a trial stands, between two steps."""

    start: Any  # the game's state at the start of every attempt
    state: Any
    history: History
    attempt: jax.Array  # a reflection belongs to the attempt that follows it
    reflection: jax.Array  # bool: the next step is one
    step: jax.Array  # how many steps there have been
    done: jax.Array


class Result(NamedTuple):
    """Of a step. All 0 for a reflection."""

    reward: jax.Array
    won: jax.Array
    before: jax.Array
    after: jax.Array
    action: jax.Array
    mistake: jax.Array
    choice: jax.Array
    done: jax.Array
    info: Info


def select(condition: jax.Array, a: T, b: T) -> T:
    """`where` over pytrees whose leaves' leading axes are those of `condition`."""

    def leaf(x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, x.ndim)), x, y)

    return jax.tree.map(leaf, a, b)


def begin(dialogue: Dialogue, start: Any) -> Progress:
    history = dialogue.prompt.new_history(dialogue.observation(start), dialogue.page(start))
    zero, no = jnp.int32(0), jnp.array(False)
    return Progress(start, start, history, attempt=zero, reflection=no, step=zero, done=no)


def prompt(
    dialogue: Dialogue, progress: Progress, override: MemoryOverride | None = None
) -> tuple[Ids, jax.Array]:
    """The next step's prompt, and how many tokens of history it had to drop."""
    shown, history = progress.attempt - progress.reflection, progress.history
    if override is not None:
        lent = override.used & (jnp.arange(len(history.turns)) < shown)
        history = history._replace(**select(lent, override.memory, history.memory)._asdict())
    return dialogue.prompt(history, shown, progress.reflection)


def anchor(dialogue: Dialogue, progress: Progress) -> jax.Array:
    """All reflections share one anchor."""
    return jnp.where(progress.reflection, 0, dialogue.anchor(progress.state))


def first_turn(progress: Progress) -> jax.Array:
    return progress.history.turns[progress.attempt] == 0


def advance(
    dialogue: Dialogue,
    progress: Progress,
    reply: Ids,
    states: jax.Array,
    outcome: jax.Array,
    served: Any = None,
    last: Any = False,
) -> tuple[Progress, Result]:
    """Applies a finished reply. `served` is this lane's part of `Dialogue.serve`.

    A turn that is the `last` ends its attempt, whatever the game says.
    """
    after, result = _play(dialogue, progress, dialogue.act(progress.state, outcome, served), last)
    result = select(progress.reflection, jax.tree.map(jnp.zeros_like, result), result)
    if dialogue.trial.reflects:
        reflected, cut = _reflect(dialogue, progress, reply, states, outcome)
        after = select(progress.reflection, reflected, after)
        cut = result.info.cut_history | (cut & progress.reflection)
        result = result._replace(info=result.info._replace(cut_history=cut))
    return after._replace(step=progress.step + 1), result


def endings(
    trial: TrialConfig, attempt: Any, turn: Any, done: Any, won: Any, failed: Any = False
) -> tuple[Any, Any]:
    """Whether a turn has ended its attempt, and the trial. For every player, in JAX or in Python.

    `attempt` and `turn` count from 0, and the rest is what the environment has answered.
    """
    ended = done | won | failed | (turn + 1 == trial.turns)
    return ended, won | failed | (ended & (attempt + 1 == trial.attempts))


def _play(
    dialogue: Dialogue, progress: Progress, played: Turn, last: Any
) -> tuple[Progress, Result]:
    trial, history, attempt = dialogue.trial, progress.history, progress.attempt
    state, info, turn = played.state, dialogue.info(played.state), history.turns[attempt]
    before, broken = dialogue.board(progress.state), info.failed | info.raised
    ended, done = endings(trial, attempt, turn, state.done | last, state.won, broken)
    following = select(ended, progress.start, state)
    history = history._replace(
        actions=history.actions.put((attempt, turn), played.action),
        observations=history.observations.put((attempt, turn), dialogue.observation(state)),
        turns=history.turns.at[attempt].add(1),
    )
    if (seen := dialogue.page(state)) and (coming := dialogue.page(following)):
        history = history._replace(page=Page(seen.text, coming.menu))
    if (told := dialogue.feedback(state)) and (earlier := history.feedback):
        latest = select(told.length > 0, earlier.put((attempt,), told), earlier)
        history = history._replace(feedback=latest)
    opening = dialogue.info(progress.start)
    info = info._replace(trimmed=info.trimmed + opening.trimmed * (turn == 0))
    again = ended & ~done
    progress = progress._replace(
        state=following,
        history=history,
        attempt=attempt + again,
        reflection=again & trial.reflects,
        done=done,
    )
    action, after = fingerprint(played.action.tokens), dialogue.board(state)
    hashes = action, played.mistake, played.choice
    return progress, Result(played.reward, state.won, before, after, *hashes, state.done, info)


def _reflect(
    dialogue: Dialogue, progress: Progress, reply: Ids, states: jax.Array, outcome: jax.Array
) -> tuple[Progress, jax.Array]:
    """Returns the progress after a reflection, and whether its remark was cut."""
    remark, cut = dialogue.cut_remark.with_cut(reply, states)
    remark = select(outcome >= 0, remark, Ids.empty(len(remark.tokens)))
    remarks = progress.history.remarks.put((progress.attempt - 1,), remark)
    history = progress.history._replace(remarks=remarks)
    return progress._replace(history=history, reflection=jnp.array(False)), cut & (outcome >= 0)
