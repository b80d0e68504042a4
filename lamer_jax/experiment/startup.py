"""What training and evaluation do first, on one process or on many."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import jax

from lamer_jax.config import Config
from lamer_jax.config.files import environments, flatten
from lamer_jax.config.scalars import structure
from lamer_jax.distributed import backends, cluster, hosts
from lamer_jax.distributed.compilation_cache import cached_in
from lamer_jax.errors import LamerError
from lamer_jax.experiment import out_of_memory
from lamer_jax.experiment.mix import Mix
from lamer_jax.experiment.programs import Experiment
from lamer_jax.model.decoder import Decoder
from lamer_jax.sizing import devices
from lamer_jax.storage import base_model
from lamer_jax.storage.workdir import Workdir
from lamer_jax.tasks.table import environment_class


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


class Reuse:
    """Keeps the latest run's environments and programs, for a next one of the same `structure`."""

    def __init__(self) -> None:
        self._kept: tuple[tuple, Mix] | None = None

    def mix(self, config: Config, memory: int | None = None) -> Mix:
        if self._kept and self._kept[0] == structure(config):
            return self._kept[1].varied(config)
        self.close()
        self._kept = structure(config), Mix(config, memory=memory)
        return self._kept[1]

    def close(self) -> None:
        if self._kept:
            self._kept[1].close()
            self._kept = None
            jax.clear_caches()  # or a long study would keep every program that it has compiled


@contextlib.contextmanager
def prepared(
    config: Config, workdir: Workdir | None = None, reuse: Reuse | None = None, **options: Any
) -> Iterator[tuple[Mix, dict[str, str]]]:
    """The experiments and their digests. Each host has read files of its own, which must agree."""
    # The sizes follow from the memory, and every process has to choose the same ones.
    memory = min(hosts.gather(devices.capacity(jax.local_devices()[0])))
    with contextlib.ExitStack() as stack:
        with hosts.together():
            for each in environments(config).values():
                environment_class(each.env).check_backends()
            files = stack.enter_context(base_model.kept(workdir, config.model))
            config = workdir.completed(config) if workdir else config
            if reuse and not files:  # A run's own copy of its model's files is for it alone.
                mix = reuse.mix(config, memory)
            else:
                mix = Mix(config, files=files, memory=memory, **options)
                stack.callback(mix.close)
            digests = mix.digests()
        _compare_hosts(mix.first, digests)
        hardware = mix.first.hardware
        notes = [backends.impatience(hardware.platform) if hardware.mesh.size > 1 else None]
        if hardware.kernels.failed_check:
            notes.append(f"This run falls back on {hardware.kernels}. It is slower, and as exact.")
        notes.append(base_model.note(files, workdir) if workdir else None)
        notes += dict.fromkeys(text for each in mix.trained for text in each.warnings)
        for note in filter(None, notes):
            hosts.say(note)
        yield mix, digests


def _compare_hosts(experiment: Experiment, digests: dict[str, str]) -> None:
    words = experiment.source.vocabulary
    model = experiment.arch, words.spellings, words.before, words.after, sorted(words.end)
    everything = digests | {"model's config and tokenizer": _digest(repr(model).encode())}
    hosts.check_same({f"The digest of the {name}": value for name, value in everything.items()})
    hosts.check_same({"The choice of kernels": str(experiment.hardware.kernels)})


def initial_model(experiment: Experiment) -> Decoder:
    with out_of_memory.explained(experiment.config, "weights"), hosts.together():
        model = experiment.initial_model()
    if jax.process_count() > 1 and experiment.source.files is not None:
        with experiment.source.open_weights() as files:
            hosts.check_same({"The digest of the weights": _digest(files.fingerprint())})
    return model


def completed(experiment: Experiment, trained: Decoder) -> Decoder:
    """The model of a checkpoint, which holds no frozen weights."""
    has_frozen = experiment.arch.lora is not None or experiment.arch.adapter_rank
    return initial_model(experiment).updated(trained) if has_frozen else trained


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
