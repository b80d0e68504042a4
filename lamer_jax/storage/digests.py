"""Compares digests, which cover what decides a run's meaning but is not in its config."""

from collections.abc import Iterable, Iterator

from lamer_jax.config import EnvConfig, ModelConfig
from lamer_jax.config.hooks import HOOKS
from lamer_jax.errors import LamerError

# For each key that can name a function, the digest that also covers the code that it uses.
USED_BY = {key: hook.digest for key, hook in HOOKS.items() if hook.digest}
# What each kind of digest covers. The digest of one environment among several is named KIND:NAME.
MEANINGS = {
    "levels": "the levels of env.levels",
    "tasks": "the environment's data or training tasks",
    "splits": "a split of the environment's tasks",
    "env.entry": "the code of env.entry",
    "environment": "the code of env.entry, or code that it uses",
    **{key: f"the code of {key}" for key in USED_BY},
    **{name: f"the code of {key}, or code that it uses" for key, name in USED_BY.items()},
    **{f"{key} values": f"a value or a module that {key} uses" for key in ("env.entry", *USED_BY)},
    "vocabulary": "the symbols of the model",
    "base": "the weights of model.name",
    "weights": "the weights of model.name",
    "revision": "the model's revision on the hub",
    "tokenizer": "the model's config, tokenizer or chat template",
}
# A resumed run has its own copy of these, or needs them no more. Any other change ends it.
_KEPT_BY_THE_RUN = ("weights", "revision", "tokenizer")


def changed(stored: dict[str, str], found: dict[str, str]) -> set[str]:
    """Returns the names of the digests that are in both mappings, with different values."""
    return {name for name, digest in found.items() if stored.get(name, digest) != digest}


def describe(changed: Iterable[str]) -> str:
    """Returns what the named digests cover, in the order of `MEANINGS`, joined by semicolons."""
    parts = sorted(digest.partition(":") for digest in changed)
    descriptions = []
    for known_kind, meaning in MEANINGS.items():
        for kind, _, environment in parts:
            if kind == known_kind:
                descriptions.append(f"{meaning} in {environment}" if environment else meaning)
    return "; ".join(dict.fromkeys(descriptions))


def warnings(changed: set[str], run: object) -> Iterator[str]:
    """Yields a warning if any digests have `changed` for the run in the folder `run`."""
    if changed:
        yield (
            f"Warning: since the run in {run} began, this has changed: {describe(changed)}. "
            "Results from before and after the change may not be comparable."
        )


def check_resumable(
    changed: set[str], env: EnvConfig, model: ModelConfig, run: object, file: object
) -> None:
    """Raises an error if the `changed` digests forbid resuming the run in the folder `run`.

    `file` is the path of the run's stored digests, which the error may name.
    """
    if "levels" in changed:
        raise LamerError(
            f"{env.get('levels')} holds other levels than when the run in {run} began. Restore the "
            "original levels, or choose another --workdir."
        )
    if "tasks" in changed:
        raise LamerError(
            f"The environment has other tasks than when the run in {run} began. Restore its "
            "original data, or choose another --workdir."
        )
    check_model(changed, model, run)
    refused = sorted(key for key in changed if key.partition(":")[0] not in _KEPT_BY_THE_RUN)
    if refused:
        what = describe(refused).partition("; ")[0]  # The digests of one piece of code overlap.
        raise LamerError(
            f"{what[0].upper()}{what[1:]} has changed since the run in {run} began. Undo the "
            "change, or choose another --workdir. You can also keep the new version. If it does "
            f"the same, delete {' and '.join(refused)} from {file}."
        )


def check_model(changed: set[str], model: ModelConfig, run: object) -> None:
    """Raises an error if the `changed` digests show that the checkpoints are another model's."""
    if "vocabulary" in changed:
        raise LamerError(
            f"The model in {run} was trained from scratch, on other symbols than this game has. "
            "Its symbols depend on env.name, env.size, env.moves_per_turn, trial.schedule and "
            "prompt.wording, on the size of Sokoban levels over 10x10, and on the symbols of your "
            "own environment or memory rule. Restore these, also in train.mix and eval.suites, or "
            "start a new run from these weights with train.init_from."
        )
    if "base" in changed:
        raise LamerError(
            f"{model.name} holds other weights than when the run in {run} began, and the run's "
            "LoRA checkpoints work only with the original weights. Restore the original weights."
        )
