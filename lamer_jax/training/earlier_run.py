"""`train.init_from`: the weights of another run, as this one's first."""

import dataclasses

import jax
import numpy as np

from lamer_jax.algorithm.core import Algorithm
from lamer_jax.algorithm.environments import open_members
from lamer_jax.algorithm.models import ModelSource, find_model
from lamer_jax.config.comparing import differences
from lamer_jax.errors import LamerError
from lamer_jax.evaluation.overlap import trust_others
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.weights import abstract_decoder, named_leaves
from lamer_jax.runtime import out_of_memory, startup
from lamer_jax.storage import digests, store
from lamer_jax.storage.workdir import Workdir


def initial_params(algorithm: Algorithm) -> tuple[Decoder, dict[str, float]]:
    """Returns the run's first weights, and a metric with their step in the earlier run, if any.

    A value head, and the rows for symbols that the earlier run lacks, start as they would without
    `train.init_from`.
    """
    config = algorithm.config
    if config.train.init_from is None:
        return startup.initial_params(algorithm), {}
    run = Workdir(config.train.init_from)
    try:
        source = _source(algorithm, run)
        like = algorithm.model.hardware.placed(abstract_decoder(source.arch, algorithm.model.dtype))
        wanted: int | str | None = config.train.init_step
        if wanted and wanted != "best":
            wanted = int(wanted)
        with out_of_memory.explained(config, "weights"):
            step, trained = store.restore_model(run, wanted, like)
    except LamerError as error:
        raise LamerError(f"train.init_from: {error}") from None
    earlier = named_leaves(trained)
    earlier_symbols = source.vocabulary.spellings
    symbols = algorithm.model.source.vocabulary.spellings
    symbols_differ = earlier_symbols != symbols
    model = algorithm.model.shapes.params
    if symbols_differ or named_leaves(model).keys() - earlier.keys():
        model = startup.initial_params(algorithm)
    weights = named_leaves(model)
    for name in weights.keys() & earlier.keys():
        if symbols_differ and name in ("embed_tokens.weight", "lm_head.weight"):
            weights[name] = _rows_by_symbol(weights[name], symbols, earlier[name], earlier_symbols)
        else:
            weights[name] = earlier[name]
    return jax.tree.unflatten(jax.tree.structure(model), weights.values()), {"init_from/step": step}


def _source(algorithm: Algorithm, run: Workdir) -> ModelSource:
    """Returns the earlier run's model, or raises an error if this run cannot start from it."""
    config, earlier = algorithm.config, run.config()
    model_keys = ("model.name", "model.scratch.", "model.lora.")
    changed = differences(earlier, config, only=model_keys)
    if changed:
        raise LamerError(
            f"{run.path} holds another model ({changed}). Use the same model settings, or export "
            "that run and set model.name to the exported folder."
        )
    if config.model.from_scratch:
        trust_others(run, algorithm.environments.members)
        source = find_model(earlier, open_members(earlier, known=algorithm.environments.members))
    else:
        arch = dataclasses.replace(
            algorithm.model.arch, value_head=earlier.credit.estimator == "ppo"
        )
        source = dataclasses.replace(algorithm.model.source, arch=arch)
    digests.check_model(run.changed(source.digests()), earlier.model, run.path)
    return source


def _rows_by_symbol(
    fresh: jax.Array,
    symbols: tuple[bytes, ...],
    earlier: jax.Array,
    earlier_symbols: tuple[bytes, ...],
) -> jax.Array:
    """Returns [symbols, width]: a symbol's row of `earlier` if it has one, or else of `fresh`."""
    index = {symbol: i for i, symbol in enumerate(earlier_symbols)}
    rows = np.array(
        [index.get(symbol, len(earlier_symbols) + i) for i, symbol in enumerate(symbols)]
    )
    join = jax.jit(lambda a, b: jax.numpy.concatenate([a, b])[rows], out_shardings=fresh.sharding)
    return join(earlier, fresh)
