"""`train.init_from`: the weights of another run, as this one's first."""

import dataclasses

import jax
import numpy as np

from lamer_jax.errors import LamerError
from lamer_jax.evaluation.overlap import trust_others
from lamer_jax.experiment import out_of_memory, startup
from lamer_jax.experiment.environments import open_members
from lamer_jax.experiment.models import ModelSource, find_model
from lamer_jax.experiment.programs import Experiment
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.weights import abstract_decoder, named_leaves
from lamer_jax.storage import digests, store
from lamer_jax.storage.workdir import Workdir, differences


def initial_model(experiment: Experiment) -> tuple[Decoder, dict[str, float]]:
    """The run's first weights, and the metric that says which step of another run they are.

    A value head, and the rows for symbols that the other run lacks, start as they would without it.
    """
    config = experiment.config
    if config.train.init_from is None:
        return startup.initial_model(experiment), {}
    run = Workdir(config.train.init_from)
    try:
        source = _source(experiment, run)
        like = experiment.hardware.placed(abstract_decoder(source.arch, experiment.dtype))
        wanted = config.train.init_step
        with out_of_memory.explained(config, "weights"):
            step, trained = store.restore_model(
                run, int(wanted) if wanted and wanted != "best" else wanted, like
            )
    except LamerError as error:
        raise LamerError(f"train.init_from: {error}") from None
    theirs = named_leaves(trained)
    old, new = source.vocabulary.spellings, experiment.source.vocabulary.spellings
    model = experiment.abstract_state().model
    if old != new or named_leaves(model).keys() - theirs.keys():
        model = startup.initial_model(experiment)
    weights = named_leaves(model)
    for name in weights.keys() & theirs.keys():
        by_symbol = old != new and name in ("embed_tokens.weight", "lm_head.weight")
        weights[name] = _rows(weights[name], new, theirs[name], old) if by_symbol else theirs[name]
    return jax.tree.unflatten(jax.tree.structure(model), weights.values()), {"init_from/step": step}


def _source(experiment: Experiment, run: Workdir) -> ModelSource:
    ours, theirs = experiment.config, run.config()
    model = ("model.name", "model.scratch.", "model.lora.")
    if changed := differences(theirs, ours, only=model):
        raise LamerError(
            f"{run.path} holds another model ({changed}). Use the same, or export that run and "
            "give the folder as model.name."
        )
    if ours.model.from_scratch:
        trust_others(run, experiment.members)
        source = find_model(theirs, open_members(theirs, known=experiment.members))
    else:
        arch = dataclasses.replace(experiment.arch, value_head=theirs.credit.estimator == "ppo")
        source = dataclasses.replace(experiment.source, arch=arch)
    digests.check_model(run.changed(source.digests()), theirs.model, run.path)
    return source


def _rows(
    ours: jax.Array, symbols: tuple[bytes, ...], theirs: jax.Array, known: tuple[bytes, ...]
) -> jax.Array:
    index = {symbol: i for i, symbol in enumerate(known)}
    rows = np.array([index.get(symbol, len(known) + i) for i, symbol in enumerate(symbols)])
    join = jax.jit(lambda a, b: jax.numpy.concatenate([a, b])[rows], out_shardings=ours.sharding)
    return join(theirs, ours)
