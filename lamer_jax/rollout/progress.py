"""The rules of one trial: attempts, turns and reflections. No model, and no batch."""

import functools
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from lamer_jax.text.custom import as_uint32
from lamer_jax.text.dialogue import Dialogue, Info, Turn
from lamer_jax.text.ids import Ids, fingerprint
from lamer_jax.text.prompt import History, Page
from lamer_jax.text.rules import Ending
from lamer_jax.text.writer import Attempt, Outcome

T = TypeVar("T")


class MemoryOverride(NamedTuple):
    """Attempts that a trial remembers in place of its own, if they are `used`.

    An attempt with no turns is not remembered at all. As the trial goes on, its own attempts take
    their places here.
    """

    attempts: Attempt  # [attempts - 1]
    used: jax.Array


class Progress(NamedTuple):
    """Where a trial stands, between two steps."""

    start: Any  # the game's state at the start of the attempt
    state: Any
    history: History
    attempt: jax.Array  # a reflection belongs to the attempt that follows it
    reflection: jax.Array  # bool: the next step is a reflection
    step: jax.Array  # how many steps there have been
    done: jax.Array
    wins: jax.Array
    seed: jax.Array  # uint32: of the schedule's random keys
    chosen: Any  # the next start, or None if the schedule does not choose any
    restarts: jax.Array  # bool: an attempt begins, and has to be given its start by `restart`
    override: MemoryOverride | None


class Result(NamedTuple):
    """The outcome of a step, which `Trials` records.

    A reflection has only the last two fields, and `info.cut_history` for a remark that was cut.
    """

    reward: jax.Array
    won: jax.Array
    before: jax.Array
    after: jax.Array
    action: jax.Array
    mistake: jax.Array
    choice: jax.Array
    done: jax.Array
    info: Info
    remark_length: Any = np.int32(0)
    remark_hash: Any = np.uint32(0)


def select(condition: jax.Array, a: T, b: T) -> T:
    """Returns `a` where `condition` holds, and `b` elsewhere, for two pytrees of arrays.

    The leading axes of every leaf are those of `condition`.
    """

    def leaf(x: jax.Array, y: jax.Array) -> jax.Array:
        if x is y:
            return x
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, x.ndim)), x, y)

    return jax.tree.map(leaf, a, b)


def seed_of(task_key: Any) -> jax.Array:
    """Returns the `Progress.seed` of all trials of a task, from its key or its written start."""
    return fingerprint(jnp.concatenate([as_uint32(x).ravel() for x in jax.tree.leaves(task_key)]))


def begin(
    dialogue: Dialogue, start: Any, seed: Any = 0, override: MemoryOverride | None = None
) -> Progress:
    """Returns the progress of a new trial whose game is in the state `start`."""
    zero, false = jnp.int32(0), jnp.array(False)
    return Progress(
        start=start,
        state=start,
        history=dialogue.prompt.new_history(dialogue.observation(start), dialogue.page(start)),
        attempt=zero,
        reflection=false,
        step=zero,
        done=false,
        wins=zero,
        seed=jnp.uint32(seed),
        chosen=dialogue.for_schedule(start, start)[0] if dialogue.rules.chooses_starts else None,
        restarts=false,
        override=override,
    )


def restart(dialogue: Dialogue, progress: Progress, start: Any) -> Progress:
    """Returns the progress of a trial that `restarts`, with its attempt in the state `start`."""
    new = dialogue.prompt.new_history(dialogue.observation(start), dialogue.page(start))
    current = progress.history.current._replace(opening=new.current.opening)
    history = progress.history._replace(current=current, page=new.page)
    return progress._replace(start=start, state=start, history=history, restarts=jnp.array(False))


def prompt(dialogue: Dialogue, progress: Progress) -> tuple[Ids, jax.Array]:
    """Returns the next step's prompt, and how many tokens of history it had to drop."""
    return dialogue.prompt(progress.history, progress.reflection)


def anchor(dialogue: Dialogue, progress: Progress) -> jax.Array:
    """Returns the hash that GiGPO groups the next step by. All reflections get the same one."""
    return jnp.where(progress.reflection, 0, dialogue.anchor(progress.state))


def first_turn(progress: Progress) -> jax.Array:
    """Returns whether the current attempt has had no turn yet."""
    return progress.history.current.turns == 0


def advance(
    dialogue: Dialogue,
    progress: Progress,
    reply: Ids,
    states: jax.Array,
    outcome: jax.Array,
    served: Any = None,
    last: Any = False,
) -> tuple[Progress, Result]:
    """Applies a finished reply, and returns the new progress and the step's result.

    `served` is this lane's part of `Dialogue.serve`. A turn that is the `last` ends its attempt,
    whatever the game says.
    """
    played = dialogue.act(progress.state, outcome, served)
    after, result = _play_turn(dialogue, progress, played, last)
    result = select(progress.reflection, jax.tree.map(jnp.zeros_like, result), result)
    if dialogue.trial.reflects:
        remark, cut = remark_of(dialogue, reply, states, outcome)
        has_remark = progress.reflection & ~dialogue.cut_remark.is_blank(remark)
        after = select(progress.reflection, _reflect(dialogue, progress, remark, has_remark), after)
        cut = result.info.cut_history | (cut & progress.reflection)
        result = result._replace(
            info=result.info._replace(cut_history=cut),
            remark_length=jnp.where(has_remark, remark.length, 0),
            remark_hash=jnp.where(has_remark, fingerprint(jnp.append(*remark)), 0),
        )
    return after._replace(step=progress.step + 1), result


def remark_of(
    dialogue: Dialogue, reply: Ids, states: jax.Array, outcome: jax.Array
) -> tuple[Ids, jax.Array]:
    """Returns a reflection's remark, which is empty if it is invalid, and whether that was cut."""
    remark, cut = dialogue.cut_remark(reply, states)
    return select(outcome >= 0, remark, Ids.empty(len(remark.tokens))), cut & (outcome >= 0)


def _play_turn(
    dialogue: Dialogue, progress: Progress, played: Turn, last: Any
) -> tuple[Progress, Result]:
    """Adds a turn to the history. If that ends its attempt, the schedule says what follows."""
    trial, state = dialogue.trial, played.state
    info = dialogue.info(state)
    turn = progress.history.current.turns
    is_broken = info.failed | info.raised
    ended = state.done | state.won | is_broken | last | (turn + 1 == trial.turns)
    following = select(ended, progress.start, state)

    current = _with_turn(dialogue, progress.history.current, played)
    page, next_page = dialogue.page(state), dialogue.page(following)
    if page is not None and next_page is not None:
        page = Page(page.text, next_page.menu)
    wins = progress.wins + state.won
    goes_on, chosen = dialogue.rules.schedule(_ending(dialogue, progress, current, wins, state))
    retries = ended & goes_on & ~is_broken & (progress.attempt + 1 < trial.attempts)
    after = progress._replace(
        state=following,
        history=progress.history._replace(current=current, page=page),
        attempt=progress.attempt + retries,
        reflection=retries & trial.reflects,
        done=ended & ~retries,
        wins=wins,
        chosen=chosen,
    )
    if trial.attempts > 1 and not trial.reflects:
        after = select(retries, _remember(dialogue, after), after)

    opening = dialogue.info(progress.start)
    return after, Result(
        reward=played.reward,
        won=state.won,
        before=dialogue.board(progress.state),
        after=dialogue.board(state),
        action=fingerprint(played.action.tokens),
        mistake=played.mistake,
        choice=played.choice,
        done=state.done,
        info=info._replace(trimmed=info.trimmed + opening.trimmed * (turn == 0)),
    )


def _with_turn(dialogue: Dialogue, attempt: Attempt, played: Turn) -> Attempt:
    """Returns the attempt with one more turn. Of the feedback it keeps the latest."""
    turn, state = attempt.turns, played.state
    feedback = dialogue.feedback(state)
    if feedback is not None:
        feedback = select(feedback.length > 0, feedback, attempt.feedback)
    return attempt._replace(
        turns=turn + 1,
        won=state.won,
        actions=attempt.actions.put((turn,), played.action),
        observations=attempt.observations.put((turn,), dialogue.observation(state)),
        choices=attempt.choices.at[turn].set(played.choice),
        rewards=attempt.rewards.at[turn].set(played.reward),
        feedback=feedback,
    )


def _ending(
    dialogue: Dialogue, progress: Progress, attempt: Attempt, wins: jax.Array, state: Any
) -> Ending:
    """Returns what the schedule is told, should `attempt` end in `state`."""
    start, state = dialogue.for_schedule(progress.start, state)
    key = jax.random.fold_in(jax.random.key(progress.seed), attempt.number)
    draw = functools.partial(dialogue.rules.draw, split=dialogue.split)  # type: ignore[call-arg]
    return Ending(attempt.number, attempt.won, attempt.reward, wins, start, state, key, draw)


def _reflect(
    dialogue: Dialogue, progress: Progress, remark: Ids, has_remark: jax.Array
) -> Progress:
    """Returns the progress after a reflection."""
    history = progress.history
    history = history._replace(
        current=history.current._replace(remark=remark, has_remark=has_remark)
    )
    return _remember(dialogue, progress._replace(history=history, reflection=jnp.array(False)))


def _remember(dialogue: Dialogue, progress: Progress) -> Progress:
    """Gives the attempt that has ended to the memory rule, and begins the next one."""
    history, override = progress.history, progress.override
    ended = kept = history.current
    if override is not None:
        kept = select(
            override.used, jax.tree.map(lambda x: x[ended.number], override.attempts), ended
        )
        own = jax.tree.map(lambda x, y: x.at[ended.number].set(y), override.attempts, ended)
        override = override._replace(attempts=own)
    remembered = history._replace(
        memory=dialogue.rules.memory.update(history.memory, kept),
        last=Outcome(kept.number, kept.won, kept.reward),
    )
    if override is not None:
        remembered = select(kept.turns > 0, remembered, history)
    blank = dialogue.prompt.blank_attempt()
    return progress._replace(
        history=remembered._replace(
            current=blank._replace(number=ended.number + 1, opening=ended.opening)
        ),
        restarts=jnp.array(dialogue.rules.chooses_starts),
        override=override,
    )
