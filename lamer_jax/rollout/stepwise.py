"""The rollout's own rules and prompts, a step at a time, for a trial that Python drives."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lamer_jax.rollout import generate, progress
from lamer_jax.rollout.generate import Context
from lamer_jax.rollout.loop import close_context
from lamer_jax.rollout.progress import MemoryOverride, Progress
from lamer_jax.rollout.trials import Trials
from lamer_jax.text.automaton import THINK, THINK_END
from lamer_jax.text.dialogue import Dialogue
from lamer_jax.text.grammar import REMARK_TAG
from lamer_jax.text.ids import Ids
from lamer_jax.text.pages import encodable


class Stepper:
    """The rollout's functions, compiled one by one. Any number of trials can share them."""

    def __init__(self, dialogue: Dialogue) -> None:
        self.dialogue = dialogue
        self.begin = jax.jit(functools.partial(progress.begin, dialogue))
        self.restart = jax.jit(functools.partial(progress.restart, dialogue))
        self.remark = jax.jit(functools.partial(progress.remark_of, dialogue))
        self.open = jax.jit(functools.partial(fresh_context, dialogue))
        self.replied = jax.jit(functools.partial(with_reply, dialogue))
        self.close = jax.jit(functools.partial(close_context, dialogue))

    def encode(self, reply: str, reflection: bool, was_cut: bool = False) -> list[int]:
        """Returns the ids of a reply's text as the sampler would have left them, with no limit.

        Thinking is never read as the answer. If the model thinks, all is thinking until that ends.
        A reply that `was_cut` gets no end token, unless it would have no token at all.
        """
        vocabulary, grammar = self.dialogue.vocabulary, self.dialogue.grammar
        reply = encodable(reply)
        # Prefer an end token that the chat template itself puts after a reply.
        end_tokens = vocabulary.end.intersection(vocabulary.after) or vocabulary.end
        end = [min(end_tokens)] if end_tokens else []
        if was_cut and reply.strip() not in ("", vocabulary.thought_start.strip()):
            end = []
        if vocabulary.thought_end is None:
            if THINK_END in reply and THINK not in reply.partition(THINK_END)[0]:
                reply = THINK + reply  # The server's chat template has opened the block.
            return grammar.read(reflection, [*vocabulary.encode(reply), *end])
        reply = reply.removeprefix(vocabulary.thought_start)
        reply = reply.removeprefix(vocabulary.thought_start.strip())
        thought, closed, answer = reply.partition(vocabulary.decode([vocabulary.thought_end]))
        if not closed:
            return [*vocabulary.encode(thought), *end]
        answer_ids = grammar.read(reflection, [*vocabulary.encode(answer), *end])
        return [*vocabulary.encode(thought), vocabulary.thought_end, *answer_ids]

    def spelled(self, tag: str, body: str) -> list[int]:
        """Returns the ids of a reply with only that action or remark: no thinking or reasoning."""
        vocabulary = self.dialogue.vocabulary
        no_thought = (
            "" if vocabulary.thought_end is None else vocabulary.decode([vocabulary.thought_end])
        )
        return self.encode(no_thought + self.dialogue.grammar.spell(tag, body), tag == REMARK_TAG)


def fresh_context(dialogue: Dialogue, now: Progress) -> Context:
    """Returns the context of a trial's next step, with no cache, no key and no reply yet."""
    prompt, dropped = progress.prompt(dialogue, now)
    legal = dialogue.legal(now.state)
    limit = dialogue.grammar.limit(now.reflection)
    no_key = jnp.zeros(0)
    return generate.open_context(dialogue, prompt, dropped, now.reflection, legal, limit, no_key)


def with_reply(dialogue: Dialogue, context: Context, reply: Ids) -> Context:
    """Returns the context as the sampler would have left it after that reply."""

    def read(state: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        following = dialogue.grammar.advance(state, reply.tokens[index], context.legal)
        within = index < reply.length
        return jnp.where(within, following, state), state * within

    first = jnp.int32(context.grammar_state)
    last, states = jax.lax.scan(read, first, jnp.arange(len(reply.tokens)))
    tokens = jnp.pad(context.tokens, (0, len(states) - len(context.reply.tokens)))
    return context._replace(
        tokens=jax.lax.dynamic_update_slice(tokens, reply.tokens, [context.prompt_length]),
        reply=reply,
        log_probs=jnp.zeros(len(states)),
        grammar_states=states,
        grammar_state=last,
    )


class Trial:
    """One trial that Python plays a step at a time.

    A step is a call of `reply`, and then one of `advance` with the game's answer to that reply.
    If the trial then `restarts`, it needs a call of `restart`.
    """

    def __init__(
        self,
        stepper: Stepper,
        start: Any,
        task_key: Any = 0,
        override: MemoryOverride | None = None,
    ) -> None:
        self._stepper = stepper
        self.dialogue = stepper.dialogue
        self.steps: list[Trials] = []  # each without leading axes
        self._was_cut: bool | None = None
        self._move_to(stepper.begin(start, progress.seed_of(task_key), override))

    @property
    def prompt(self) -> list[int]:
        """The token ids of the next step's prompt."""
        return self.context.tokens[: self.context.prompt_length].tolist()

    @property
    def first_turn(self) -> Any:
        """Whether the current attempt has had no turn yet."""
        return progress.first_turn(self.now)

    def reply(self, ids: Sequence[int], was_cut: bool | None = None) -> None:
        """Takes a whole reply, which may be longer than the sampler's limit.

        `was_cut` says whether it has reached the limit of whoever wrote it, if that is known.
        """
        self._was_cut = was_cut
        capacity = len(self.context.reply.tokens)
        while capacity < len(ids):
            capacity *= 2
        tokens: Any = np.pad(np.array(ids, np.int32), (0, capacity - len(ids)))
        reply = Ids(tokens, np.int32(len(ids)))  # type: ignore[arg-type]
        self.context: Context = jax.device_get(self._stepper.replied(self.context, reply))

    def serve(self, slot: int = 0) -> Any:
        """Plays the reply in the run's own environment, and returns the answer for `advance`."""
        now = self.now
        if now.reflection:
            return self.dialogue.unserved(now.state)
        return self.dialogue.serve_one(self.context.reply, self.first_turn, now.attempt, slot)

    def restart(self, start: Any = None, slot: int = 0) -> None:
        """If an attempt waits for its start, gives it `start` or else the schedule's choice."""
        now = self.now
        if not now.restarts:
            return
        if start is None:
            start = self.dialogue.reopen_one(now.start, now.chosen, slot)
        self._move_to(self._stepper.restart(now, start))

    def advance(self, served: Any, last: bool = False) -> None:
        """Applies the reply, records its step, and prepares the next prompt.

        `served` is the game's answer. A turn that is the `last` ends its attempt.
        """
        now, step = self._stepper.close(self.now, self.context, served, last)
        if self._was_cut is not None:
            step = step._replace(cut_reply=np.bool_(self._was_cut))
        self.steps = [*self.steps, jax.device_get(step)]  # A copy of the trial keeps its own.
        self._move_to(now)

    def record(self, failed: bool = False) -> Trials:
        """Returns the trial's [steps], as a rollout records them. A failed trial's are blank."""
        served = self.dialogue.unserved(self.now.state)
        _, shapes = self._stepper.close.eval_shape(self.now, self.context, served, False)
        blank = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        steps = self.steps
        if failed or any(step.failed for step in steps):
            steps = [blank._replace(failed=np.True_)]
        unused = [blank] * (self.dialogue.trial.max_steps - len(steps))
        return stacked([*steps, *unused])

    def so_far(self) -> Trials:
        """Returns its `record`, in which the first step stands for the prompt that comes next."""
        record = self.record()
        record.dropped_tokens[0] = self.context.dropped  # type: ignore[index]
        record.prompt_length[0] = self.context.prompt_length  # type: ignore[index]
        return record

    def _move_to(self, now: Progress) -> None:
        """Sets the trial's progress, and opens the context of its next step."""
        self.now, self.context = jax.device_get((now, self._stepper.open(now)))


def stacked(trees: Sequence[Any]) -> Any:
    """Stacks pytrees along a new first axis. Arrays that are shorter than others end in zeros."""

    def stack(*arrays: Any) -> np.ndarray:
        shape = [max(sizes) for sizes in zip(*map(np.shape, arrays), strict=True)]
        whole = np.zeros((len(arrays), *shape), arrays[0].dtype)
        for index, array in enumerate(arrays):
            corner: Any = index, *(slice(size) for size in np.shape(array))
            whole[corner] = array
        return whole

    return jax.tree.map(stack, *trees)
