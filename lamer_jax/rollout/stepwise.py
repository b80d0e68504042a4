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
    """The compiled pieces, which any number of trials share."""

    def __init__(self, dialogue: Dialogue) -> None:
        self.dialogue = dialogue
        self.begin = jax.jit(functools.partial(progress.begin, dialogue))
        self.open = jax.jit(self._open)
        self.replied = jax.jit(self._replied)
        self.close = jax.jit(functools.partial(close_context, dialogue))

    def encode(self, reply: str, reflection: bool) -> list[int]:
        """Returns a reply's text as the sampler would have left it, but with no limit.

        Thinking is never read as the answer. If the model thinks, all is thinking until that ends.
        """
        words, grammar, reply = self.dialogue.vocabulary, self.dialogue.grammar, encodable(reply)
        end = sorted(words.end.intersection(words.after) or words.end)[:1]
        if words.thought_end is None:
            if THINK_END in reply and THINK not in reply.partition(THINK_END)[0]:
                reply = THINK + reply  # The server's chat template has opened the block.
            return grammar.read(reflection, [*words.encode(reply), *end])
        reply = reply.removeprefix(words.thought_start).removeprefix(words.thought_start.strip())
        thought, closed, answer = reply.partition(words.decode([words.thought_end]))
        if not closed:
            return [*words.encode(thought), *end]
        answer_ids = grammar.read(reflection, [*words.encode(answer), *end])
        return [*words.encode(thought), words.thought_end, *answer_ids]

    def spelled(self, tag: str, body: str) -> list[int]:
        """The reply that is only that action or remark, with no thinking and no reasoning."""
        words = self.dialogue.vocabulary
        no_thought = "" if words.thought_end is None else words.decode([words.thought_end])
        return self.encode(no_thought + self.dialogue.grammar.spell(tag, body), tag == REMARK_TAG)

    def _open(self, now: Progress, override: MemoryOverride | None) -> Context:
        dialogue = self.dialogue
        prompt, dropped = progress.prompt(dialogue, now, override)
        legal, limit = dialogue.legal(now.state), dialogue.grammar.limit(now.reflection)
        empty, no_key = Ids.empty(dialogue.max_context), jnp.zeros(0)
        return generate.open_context(
            dialogue, prompt, dropped, now.reflection, legal, limit, no_key, empty
        )

    def _replied(self, context: Context, reply: Ids) -> Context:
        def read(state: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
            following = self.dialogue.grammar.advance(state, reply.tokens[index], context.legal)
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
    """Each step is `reply`, and then `advance` with what the game has made of that."""

    def __init__(self, stepper: Stepper, start: Any, override: MemoryOverride | None = None):
        self._stepper, self._override, self.dialogue = stepper, override, stepper.dialogue
        self.steps: list[Trials] = []  # each without leading axes
        self._was_cut: bool | None = None
        self._reach(stepper.begin(start))

    @property
    def prompt(self) -> list[int]:
        return self.context.tokens[: self.context.prompt_length].tolist()

    @property
    def first_turn(self) -> Any:
        return progress.first_turn(self.now)

    def reply(self, ids: Sequence[int], was_cut: bool | None = None) -> None:
        """Takes a whole reply, which may be longer than the sampler's limit.

        `was_cut` says whether it has reached the limit of whoever wrote it, if that is known.
        """
        room, self._was_cut = len(self.context.reply.tokens), was_cut
        while room < len(ids):
            room *= 2
        tokens: Any = np.pad(np.array(ids, np.int32), (0, room - len(ids)))
        reply = Ids(tokens, np.int32(len(ids)))  # type: ignore[arg-type]
        self.context: Context = jax.device_get(self._stepper.replied(self.context, reply))

    def serve(self, slot: int = 0) -> Any:
        """Plays the reply in the run's own environment."""
        now, reply = self.now, self.context.reply
        return self.dialogue.serve_one(
            now.state, reply, self.first_turn, bool(now.reflection), slot
        )

    def advance(self, served: Any, last: bool = False) -> None:
        now, step = self._stepper.close(self.now, self.context, served, last)
        if self._was_cut is not None:
            step = step._replace(cut_reply=np.bool_(self._was_cut))
        self.steps = [*self.steps, jax.device_get(step)]  # A copy of the trial keeps its own.
        self._reach(now)

    def record(self, failed: bool = False) -> Trials:
        """[steps], as a rollout records them."""
        served = self.dialogue.serve_one(self.now.state, self.context.reply, self.first_turn, True)
        _, like = self._stepper.close.eval_shape(self.now, self.context, served, False)
        blank, steps = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like), self.steps
        if failed or any(step.failed for step in steps):
            steps = [blank._replace(failed=np.True_)]
        return stacked([*steps, *[blank] * (self.dialogue.trial.max_steps - len(steps))])

    def so_far(self) -> Trials:
        """Returns its `record`, in which the first step stands for the prompt that comes next."""
        record = self.record()
        record.dropped_tokens[0] = self.context.dropped  # type: ignore[index]
        record.prompt_length[0] = self.context.prompt_length  # type: ignore[index]
        return record

    def _reach(self, now: Progress) -> None:
        self.now, self.context = jax.device_get((now, self._stepper.open(now, self._override)))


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
