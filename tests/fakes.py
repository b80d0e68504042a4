"""An experiment whose rollout and update are a few lines of NumPy, so that nothing large compiles.

All around them is real. The policy wins with a chance that grows with its weights, which each
update moves by what the batch has won. So a step that is lost or done twice shows in the metrics.
"""

import jax
import numpy as np

from lamer_jax import Trials, load_config
from lamer_jax.experiment import mix
from lamer_jax.experiment.programs import Experiment

SETTINGS = {"train.steps": 12, "train.tasks": 4, "eval.every": 4, "eval.tasks": 40}
SETTINGS |= {"checkpoint.every": 3, "log.trials_every": 5, "log.report": False}
_FLAGS = ("reflection", "valid", "won", "failed", "done", "cut_feedback")
_HASHES = ("action", "mistake", "choice")


def config(changes=None):
    return load_config("minesweeper_tiny", SETTINGS | (changes or {}))


def install(monkeypatch):
    monkeypatch.setattr(mix, "Experiment", FakeExperiment)


class FakeExperiment(Experiment):
    growth = 0.03  # of the weights, for a batch that is all won
    invents_tasks = True  # Listing the real ones takes a compilation.

    def __init__(self, config, **options):
        super().__init__(config, **options)

    def _bind(self):
        super()._bind()
        self.train_rollout, self.eval_rollout, self.learn = (
            self._train,
            self._evaluate,
            self._update,
        )
        self.start_state = lambda model: self._filled(self.abstract_state(), 0)._replace(
            model=model
        )
        settings = self.config.eval
        if self.invents_tasks:
            tasks = np.arange(settings.tasks, dtype=np.uint64)
            self.tasks.evaluated = tasks.repeat(settings.trials_per_task)

    def initial_model(self):
        return self._filled(self.abstract_state().model, 0.25)

    def abstract_trials(self):
        return self._train(self.initial_model(), 1)

    def _filled(self, like, value):
        return jax.tree.map(
            lambda x: jax.device_put(np.full(x.shape, value, x.dtype), x.sharding), like
        )

    def _train(self, model, step):
        train = self.training.train
        return self._play(
            model, (train.tasks, train.trials_per_task), self.training.trial, [0, step]
        )

    def _evaluate(self, model, step, first):
        return self._play(model, (self.eval_batch, 1), self.config.trial, [1, step, first])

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

    def _update(self, state, trials, step, advantage=None, on_policy=True, microbatching=None):
        advantage = (
            (trials.reward - 1) * trials.live if advantage is None else np.asarray(advantage)
        )
        finite, before = np.isfinite(advantage).all(), np.asarray(state.model.norm.weight[...])[0]
        after = before + finite * self.growth * trials.won.any(-1).mean()
        figures = {"loss": before, "largest_weight": after, "skipped_updates": int(not finite)}
        figures |= {"grad_norm": 1.0 if finite else np.nan, "update_tokens": 1, "update_flops": 1}
        model = self._filled(self.abstract_state().model, after)
        return state._replace(model=model), jax.tree.map(np.array, figures), advantage
