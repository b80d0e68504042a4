"""Short runs to export, and the logits that an export is compared with."""

import jax
import numpy as np

from lamer_jax import load_config
from lamer_jax.algorithm.build import assemble
from lamer_jax.storage.checkpoints import Checkpoints
from tests.helpers.algorithms import (
    first_params,
)

SHORT = {"train.steps": 2, "eval.tasks": 4, "optim.learning_rate": 0.02, "env.reward": "shaped"}
SHORT |= {"trial.attempts": 1, "trial.turns": 2, "checkpoint.every": 1, "checkpoint.keep": 2}
LORA = {"model.lora.rank": 2, "model.lora.alpha": 6}


def restored(workdir):
    algorithm = assemble(load_config(workdir / "config.yaml"))
    with Checkpoints(workdir / "checkpoints") as checkpoints:
        trained = checkpoints.restore_model(2, algorithm.model.shapes.params)
    return algorithm, first_params(algorithm).updated(trained)


@jax.jit
def our_logits(model, tokens):
    return model.head.logits(model(tokens, np.arange(tokens.shape[1])[None])[0])
