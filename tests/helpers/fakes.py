"""An algorithm whose rollout and update are a few lines of NumPy, so that nothing large compiles.

All around them is real. The policy wins with a chance that grows with its weights, which each
update moves by what the batch has won. So a step that is lost or done twice shows in the metrics.
"""

import jax
import numpy as np

from lamer_jax import Trials, load_config
from lamer_jax.algorithm import build
from lamer_jax.algorithm.bound import BoundEnvironment
from lamer_jax.algorithm.core import Algorithm
from lamer_jax.algorithm.programs import Runner

SETTINGS = {"train.steps": 12, "train.tasks": 4, "eval.every": 4, "eval.tasks": 40}
SETTINGS |= {"checkpoint.every": 3, "log.trials_every": 5, "log.report": False}
_FLAGS = ("reflection", "valid", "won", "failed", "done", "cut_feedback", "raised")
_FLAGS += ("cut_history", "cut_reply", "shared")
_HASHES = ("action", "mistake", "choice")


def config(changes=None):
    return load_config("minesweeper_tiny", SETTINGS | (changes or {}))


def install(monkeypatch):
    monkeypatch.setattr(Runner, "compile_ahead", lambda self, calls: None)
    monkeypatch.setattr(build, "Algorithm", FakeAlgorithm)
    monkeypatch.setattr(build, "BoundEnvironment", FakeEnvironment)


def _filled(like, value):
    return jax.tree.map(
        lambda x: jax.device_put(np.full(x.shape, value, x.dtype), x.sharding), like
    )


class FakeEnvironment(BoundEnvironment):
    invents_tasks = True  # Listing the real ones takes a compilation.

    def __post_init__(self):
        super().__post_init__()
        settings = self.config.eval
        if self.invents_tasks:
            tasks = np.arange(settings.tasks, dtype=np.uint64)
            self.tasks.evaluated = tasks.repeat(settings.trials_per_task)

    def trial_shapes(self):
        return self.play_training(_filled(self.model.shapes.params, 0.25), 1)

    def play_training(self, params, step):
        config = self.config.for_training()
        shape = config.train.tasks, config.train.trials_per_task
        return self._play(params, shape, config.trial, [0, step])

    def play_evaluation(self, params, key, step, first, overrides=None):
        return self._play(params, (self.eval_batch, 1), self.config.trial, [1, step, first]), None

    def _play(self, model, shape, trial, stream):
        """Each attempt is one turn. Its luck does not depend on how many attempts there are."""
        rng, shape = np.random.default_rng([self.config.seed, *stream]), (*shape, trial.attempts)
        lucky = np.asarray(model.norm.weight[...])[0] > rng.random(shape[::-1]).T
        live = lucky.cumsum(-1) - lucky == 0
        fields = {name: np.zeros(shape, np.int32) for name in Trials._fields}
        fields |= {name: np.zeros(shape, bool) for name in _FLAGS}
        fields |= {name: np.zeros(shape, np.uint32) for name in _HASHES}
        fields |= {name: np.zeros((*shape, 2, 2), np.int8) for name in ("before", "after")}
        fields |= {"tokens": np.zeros((*shape, 2), np.int32), "log_probs": np.zeros((*shape, 1))}
        fields |= {"anchor": np.zeros((*shape, 2), np.uint32), "valid": live, "won": live & lucky}
        fields |= dict.fromkeys(("prompt_length", "reply_length", "lane_passes"), live.astype(int))
        fields |= {"attempt": np.arange(trial.attempts) * live, "reward": 10.0 * (live & lucky)}
        return Trials(**fields)


class FakeAlgorithm(Algorithm):
    growth = 0.03  # of the weights, for a batch that is all won

    def init_params(self, key):
        return _filled(self.model.shapes.params, 0.25)

    def init(self, key, params):
        return _filled(self.model.shapes, 0)._replace(params=params)

    def rollout(self, params, key, step, check):
        env = self.environments.at(step)
        trials = env.play_training(params, step)
        return trials._replace(environment=trials.live * self.environments.index(env))

    def advantages(self, trials, environment):
        return (trials.reward - 1) * trials.live

    def update(self, state, trials, advantages, environment, donate):
        finite, before = np.isfinite(advantages).all(), np.asarray(state.params.norm.weight[...])[0]
        after = before + finite * self.growth * trials.won.any(-1).mean()
        figures = {"loss": before, "largest_weight": after, "skipped_updates": int(not finite)}
        figures |= {"grad_norm": 1.0 if finite else np.nan, "update_tokens": 1, "update_flops": 1}
        params = _filled(self.model.shapes.params, after)
        return state._replace(params=params), jax.tree.map(np.array, figures)
