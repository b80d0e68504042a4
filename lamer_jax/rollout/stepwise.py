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
        """A reply's text as the sampler would have left it, but for its limit.

        Thinking is never read as the answer. If the model thinks, all is thinking until that ends.
        """
        words, grammar = self.dialogue.vocabulary, self.dialogue.grammar
        closing = [] if words.thought_end is None else [words.thought_end]
        thought, closed, answer = encodable(reply).rpartition(words.decode(closing) or "</think>")
        end = sorted(words.end.intersection(words.after) or words.end)[:1]
        if closing and not closed:
            return [*words.encode(answer)[: grammar.config.thinking_tokens], *end]
        thinking = words.encode(thought)[: grammar.config.thinking_tokens] if closing else []
        return [*thinking, *closing, *grammar.read(reflection, [*words.encode(answer), *end])]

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
        tokens = jax.lax.dynamic_update_slice(context.tokens, reply.tokens, [context.prompt_length])
        return context._replace(
            tokens=tokens, reply=reply, grammar_states=states, grammar_state=last
        )


class Trial:
    """Each step is `reply`, and then `advance` with what the game has made of that."""

    def __init__(self, stepper: Stepper, start: Any, override: MemoryOverride | None = None):
        self._stepper, self._override, self.dialogue = stepper, override, stepper.dialogue
        self.steps: list[Trials] = []  # each without leading axes
        self._reach(stepper.begin(start))

    @property
    def prompt(self) -> list[int]:
        return self.context.tokens[: self.context.prompt_length].tolist()

    @property
    def first_turn(self) -> Any:
        return progress.first_turn(self.now)

    def reply(self, ids: Sequence[int]) -> None:
        """What is past the limit is lost."""
        ids = ids[: int(self.context.limit)]
        tokens: Any = np.pad(np.array(ids, np.int32), (0, self.dialogue.max_reply - len(ids)))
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
        self.steps = [*self.steps, jax.device_get(step)]  # A copy of the trial keeps its own.
        self._reach(now)

    def record(self, failed: bool = False) -> Trials:
        """[steps], as a rollout records them."""
        served = self.dialogue.serve_one(self.now.state, self.context.reply, self.first_turn, True)
        _, like = self._stepper.close.eval_shape(self.now, self.context, served, False)
        room, steps = self.dialogue.trial.max_steps, self.steps
        record = jax.tree.map(lambda x: np.zeros((room, *x.shape), x.dtype), like)
        if failed or any(step.failed for step in steps):
            record.failed[0], steps = True, []
        for index, step in enumerate(steps):
            for field, value in zip(record, step, strict=True):
                field[index] = value
        return record

    def _reach(self, now: Progress) -> None:
        self.now, self.context = jax.device_get((now, self._stepper.open(now, self._override)))
