"""What training and evaluation do first, on one process or on many."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import jax

from lamer_jax.algorithm.build import assemble, common_memory
from lamer_jax.algorithm.core import Algorithm
from lamer_jax.algorithm.environments import code_digests, environment_digests
from lamer_jax.config import Config
from lamer_jax.config.overrides import flatten
from lamer_jax.distributed import backends, cluster, hosts
from lamer_jax.distributed.compilation_cache import cached_in
from lamer_jax.errors import LamerError
from lamer_jax.model.decoder import Decoder
from lamer_jax.runtime import out_of_memory
from lamer_jax.storage import base_model
from lamer_jax.storage.workdir import Workdir
from lamer_jax.tasks import seeds


@contextlib.contextmanager
def running(config: Config) -> Iterator[None]:
    """Joins the other processes, which must have the same config, and keeps what is compiled."""
    cluster.join(config.cluster)
    backends.start()
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise LamerError(
            f"This host is one of {jax.process_count()} in a TPU slice. Run the command on all "
            "of them, with --config.cluster.auto_detect=true."
        )
    with hosts.losses_explained():
        hosts.check_same(flatten(config) | {"JAX's version": jax.__version__})
        with cached_in(config.cluster.compilation_cache):
            yield


@contextlib.contextmanager
def prepared(
    config: Config, workdir: Workdir | None = None, **options: Any
) -> Iterator[tuple[Algorithm, dict[str, str]]]:
    """Yields the algorithm of a run, and its `digests`. The `options` are those of `assemble`.

    A run that `workdir` holds keeps its tokenizer and the limits that it has chosen. Each host
    reads files of its own, and those must agree.
    """
    memory = common_memory()
    with contextlib.ExitStack() as stack:
        with hosts.together():
            files = stack.enter_context(base_model.kept(workdir, config.model))
            if workdir is not None:
                config = workdir.completed(config)
            algorithm = stack.enter_context(assemble(config, files=files, memory=memory, **options))
            found = digests(algorithm)
        _compare_hosts(algorithm, found)
        hardware = algorithm.model.hardware
        notes = [backends.impatience(hardware.platform) if hardware.mesh.size > 1 else None]
        if hardware.kernels.failed_check:
            notes.append(
                f"This run falls back on {hardware.kernels}. This is slower, but just as accurate."
            )
        if workdir is not None:
            notes.append(base_model.note(files, workdir))
        for note in filter(None, [*notes, *algorithm.warnings]):
            hosts.say(note)
        yield algorithm, found


def digests(algorithm: Algorithm) -> dict[str, str]:
    """Returns the digests of what decides a run's meaning, but is not in its config."""
    of_environments = environment_digests(algorithm.environments.members)
    return of_environments | algorithm.model.source.digests() | code_digests(algorithm.config)


def initial_params(algorithm: Algorithm) -> Decoder:
    """Returns `init_params` for the config's seed, and checks that all hosts have read the same."""
    source = algorithm.model.source
    with out_of_memory.explained(algorithm.config, "weights"), hosts.together():
        params = algorithm.init_params(seeds.root(algorithm.config.seed))
    if jax.process_count() > 1 and source.files is not None:
        with source.open_weights() as files:
            hosts.check_same({"The digest of the weights": _digest(files.fingerprint())})
    return params


def with_frozen(algorithm: Algorithm, trained: Decoder) -> Decoder:
    """Returns the whole model for the weights of a checkpoint, which holds no frozen ones."""
    arch = algorithm.model.arch
    if arch.lora is None and not arch.adapter_rank:
        return trained
    return initial_params(algorithm).updated(trained)


def _compare_hosts(algorithm: Algorithm, found: dict[str, str]) -> None:
    model, words = algorithm.model, algorithm.model.source.vocabulary
    described = model.arch, words.spellings, words.before, words.after, sorted(words.end)
    everything = found | {"model's config and tokenizer": _digest(repr(described).encode())}
    hosts.check_same({f"The digest of the {name}": value for name, value in everything.items()})
    hosts.check_same({"The choice of kernels": str(model.hardware.kernels)})


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
