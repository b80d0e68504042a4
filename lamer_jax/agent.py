"""A trained agent, for a loop of the user's own."""

import copy
import functools
import os
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
import scipy.special

from envs_jax.host import Observation
from lamer_jax.algorithm.bound import BoundEnvironment
from lamer_jax.algorithm.review import check_limits
from lamer_jax.config.loading import check_for_evaluation
from lamer_jax.errors import LamerError
from lamer_jax.model.decoder import Decoder
from lamer_jax.rollout.one_lane import OneLane
from lamer_jax.rollout.stepwise import Stepper, Trial
from lamer_jax.storage.workdir import Workdir
from lamer_jax.tasks import seeds
from lamer_jax.text.game_dialogue import GameDialogue
from lamer_jax.text.grammar import ACTION_TAG
from lamer_jax.tools.evaluate import loaded


class Agent:
    """A trained agent that you call from your own loop, one trial at a time.

    Create one with `Agent.load`. The agent uses the same prompts, memory rule and reply mask as the
    run that trained it.

    For a text environment, an observation is a `str` or an `Observation`. For a JAX game, it is the
    game's state. The attributes `prompt` and `reply` hold the texts of the agent's latest step.
    """

    def __init__(self, env: BoundEnvironment, model: Decoder) -> None:
        """Use `load`."""
        self.config = env.config
        self._dialogue = env.dialogue
        self._stepper = Stepper(self._dialogue)
        self._environment = env.game
        self._check_limits = functools.partial(check_limits, env)
        sizes = env.sizes.rollout_of(1)
        self._sample = OneLane(
            model, self._dialogue, self.config.eval.sampling, sizes, env.model.hardware
        )
        self._key = seeds.key(self.config.seed, seeds.EVAL_TRIALS)
        self.reset()

    @classmethod
    def load(
        cls,
        workdir: str | os.PathLike,
        step: int | str | None = None,
        overrides: Mapping[str, Any] | None = None,
        environment: str | None = None,
        trust_remote_code: bool = False,
    ) -> Self:
        """Loads an agent from a checkpoint in `workdir`, onto one device.

        `step` is a step number or "best", and defaults to the latest checkpoint. The agent samples
        with the settings in the config's `eval` section, which you can change with `overrides`.
        `environment` is a name in `train.mix` or `eval.suites`. For `trust_remote_code`, see
        `evaluate`.
        """
        check_for_evaluation(overrides or {}, restored=True, credited=False)
        config = Workdir(workdir).config_here(overrides, trust_remote_code)
        devices = jax.local_devices()[:1]
        with loaded(config, workdir, step, False, devices=devices) as (algorithm, params, _):
            return cls(algorithm.environments.named(environment), params)

    @property
    def game(self) -> Any:
        """The JAX game that the agent was trained on, or None for a text environment."""
        return self._dialogue.text.game if isinstance(self._dialogue, GameDialogue) else None

    def board(self, text: str) -> Any:
        """Returns the game's state for a board that is written as text."""
        if self.game is None:
            raise LamerError(
                "board() works only for a JAX game, and this agent plays a text environment. Pass "
                "the text directly to act()."
            )
        return self._environment.written(text)

    def step(self, state: Any, action: str) -> tuple[Any, jax.Array]:
        """Plays an action from `act` in the JAX game, and returns the next state and the reward."""
        if not isinstance(self._dialogue, GameDialogue):
            raise LamerError(
                "step() works only for a JAX game, and this agent plays a text environment. Call "
                "the environment's own step method."
            )
        spellings = list(self._dialogue.text.spellings)
        number = spellings.index(action) if action in spellings else -1
        return self._dialogue.text.act(state, np.int32(number))  # type: ignore[arg-type]

    def reset(self) -> None:
        """Clears the agent's memory, so that it can begin a trial on a new task."""
        self._trial: Trial | None = None
        self._action: str | None = None  # until the observation after it has come
        self.prompt = self.reply = ""

    def act(self, observation: Any, reply: str | None = None) -> str:
        """Returns the agent's next action, or an empty string if its reply holds no action.

        If you pass a `reply`, the agent uses it instead of sampling one.
        """
        trial = self._trial_after(observation)
        self._trial = trial
        ids = self._reply(trial, reply)
        outcome = int(self._dialogue.grammar.outcome(trial.context.grammar_state))
        self._action = self._dialogue.action_text(ids, outcome)
        return self._action

    def probabilities(self, observation: Any) -> dict[str, float]:
        """Returns the probability that `act` takes each legal action, at temperature 1.

        Each action is scored as a reply that holds only the action, with no reasoning. The
        probabilities are then normalized to add up to 1. Calling this method does not advance the
        trial.
        """
        context = self._trial_after(observation).context
        actions = self._dialogue.whole_actions(observation)
        if not actions:
            raise LamerError(
                "The observation lists no legal actions, so there are no probabilities to compute. "
                "List them in Observation.actions."
            )
        try:
            replies = [self._stepper.spelled(ACTION_TAG, action) for action in actions]
        except ValueError as error:
            raise LamerError(
                f"{error}. List only actions that can be written with the model's symbols."
            ) from None
        log_probs = np.array([self._sample.log_prob(context, reply) for reply in replies])
        if log_probs.max() < -1e29:
            raise LamerError(
                "Each of these actions is too long for a reply. Raise reply.max_tokens."
            )
        return dict(zip(actions, scipy.special.softmax(log_probs).tolist(), strict=True))

    def _trial_after(self, observation: Any) -> Trial:
        """Returns a copy of the trial that has seen the observation, or a new trial."""
        state = self._dialogue.told(observation, self._action)
        limits = self.config.trial
        trial = Trial(self._stepper, state) if self._trial is None else copy.copy(self._trial)
        self._check_limits(trial.so_far())
        if trial.now.done:
            raise LamerError(
                f"The trial is over: it has been won, has used its {limits.attempts} attempts "
                "(trial.attempts), or has been ended by trial.schedule. Call reset() to begin a "
                "new trial."
            )
        if self._action is None:
            trial.restart(state)  # If the schedule chooses starts, you choose in its place.
            if (self._dialogue.anchor(state) != self._dialogue.anchor(trial.now.start)).any():
                raise LamerError(
                    "This attempt begins from another start than the trial's first attempt did. "
                    "Call reset() before you play a new task."
                )
        elif state.done or trial.now.history.current.turns + 1 == limits.turns:
            raise LamerError(
                f"The attempt has ended, or has used its {limits.turns} turns (trial.turns). Give "
                "this observation to reflect()."
            )
        else:
            trial.advance(state)
        return trial

    def reflect(self, observation: Any = None, reply: str | None = None) -> str | None:
        """Ends the current attempt, and returns the remark that the agent writes about it.

        `observation` is the attempt's last observation. The result is None if the agent writes no
        remark, or if no further attempt follows.
        """
        trial = self._trial
        if trial is None or self._action is None:
            raise LamerError("There is no attempt to reflect on. Call act() first.")
        if observation is None and self.game is None:
            if self.config.trial.remembers:
                raise LamerError(
                    "Pass the attempt's last observation to reflect(), because later prompts show "
                    "it."
                )
            observation = Observation("", done=True)
        served = None if observation is None else self._dialogue.told(observation, self._action)
        self._check_limits(trial.so_far())
        trial.advance(served, last=True)
        self._action = None
        if not trial.now.reflection:
            return None
        self._reply(trial, reply)
        context = trial.context
        outcome = self._dialogue.grammar.outcome(context.grammar_state)
        (tokens, length), _ = self._stepper.remark(context.reply, context.grammar_states, outcome)
        trial.advance(trial.serve())
        return self._dialogue.vocabulary.decode(tokens[:length].tolist())

    def _reply(self, trial: Trial, given: str | None) -> list[int]:
        """Gives the trial its next reply, which is sampled unless `given`. Returns its ids."""
        self._check_limits(trial.so_far())
        if given is None:
            self._key, key = jax.random.split(self._key)
            trial.reply(self._sample(trial.context, key))
        else:
            trial.reply(self._stepper.encode(given, bool(trial.now.reflection)))
        tokens, length = trial.context.reply
        decode = self._dialogue.vocabulary.decode
        ids = tokens[:length].tolist()
        self.prompt, self.reply = decode(trial.prompt), decode(ids)
        return ids
