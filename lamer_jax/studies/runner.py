"""Does what is left of a study."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax

from lamer_jax.algorithm import sharing
from lamer_jax.config import Config
from lamer_jax.config.games import GAMES
from lamer_jax.config.loading import refuse_idle_in_all, refuse_idle_in_files
from lamer_jax.config.overrides import environments
from lamer_jax.config.scalars import structure
from lamer_jax.distributed import backends, cluster, hosts
from lamer_jax.errors import LamerError
from lamer_jax.studies import parts
from lamer_jax.studies.arms import Arm, arms_of
from lamer_jax.studies.jobs import Source, Test, describe, forget_digests, perform
from lamer_jax.studies.outputs import write_results
from lamer_jax.studies.plan import Cell, Setup
from lamer_jax.studies.request import Request, requested


def study(
    source: str | os.PathLike | None = None,
    config: str | os.PathLike | None = None,
    *,
    vary: Mapping[str, Iterable[Any]] | None = None,
    methods: Sequence[str] | None = None,
    seeds: Iterable[int] | None = None,
    overrides: Mapping[str, Any] | None = None,
    out: str | os.PathLike | None = None,
    tuned: str | os.PathLike | None = None,
    shard: tuple[int, int] = (0, 1),
    trust_remote_code: bool = False,
) -> list[dict[str, Any]]:
    """Runs a study, which compares methods or settings over several seeds, and writes its results.

    This is what `lamer study` does. Runs and evaluations that have already finished are skipped.

    Args:
        source: A built-in study's name or a study's file. With None, the study only sweeps `vary`.
        config: The preset or config file that every run starts from.
        vary: The values to compare for each key, as in `{"credit.gamma_traj": [0, 0.6]}`.
        methods: The methods to compare, in place of the study's own.
        seeds: The seeds to train with, in place of the study's own.
        overrides: Settings for every run, as in `{"train.steps": 50}`.
        out: The study's folder. The default is `studies/` followed by the config's name.
        tuned: A file with settings for each method, as the study `tune` writes it.
        shard: A pair (I, N). The call then does every Nth run, starting from number I.
        trust_remote_code: Whether to allow code that a workdir names, as in `load_config`.

    Returns:
        The rows of the study's CSV file, one for each arm and seed. An arm is one of the compared
        variants. The list is empty while other shards have work left.
    """
    request = requested(
        source, config, vary, methods, seeds, overrides, out, tuned, shard, trust_remote_code
    )
    return run_study(request)


def run_study(request: Request, only_list: bool = False) -> list[dict[str, Any]]:
    """Does the unfinished jobs of this shard, and writes the results once all shards are done.

    Returns the lines of the study's CSV, or an empty list if it writes no results. With `only_list`
    it only prints what is left. With several processes, all must make the same call.
    """
    cluster.join(request.config.cluster)
    backends.start()
    _, cells = planned(request)
    _check(request, cells)
    forget_digests()
    sources = [cell.source for cell in cells]
    tested_runs = [source.run for source in sources if isinstance(source, Test) and source.run]
    needed = list(dict.fromkeys([*tested_runs, *sources]))
    number, shards = request.shard
    assigned = shard_of(needed, number, shards)
    left = [source for source in assigned if source.scores() is None]
    subject = f"The study {request.name}"
    if shards > 1:
        subject += f", in shard {number}/{shards},"
    hosts.say(
        f"{subject} needs {len(assigned)} runs and evaluations, of which {len(left)} are left."
    )

    arm_labels = dict.fromkeys(needed, "") | {cell.source: cell.arm.label for cell in cells}
    compiled_for = None
    for done, source in enumerate(_in_order(left), 1):
        hosts.say(f"[{done}/{len(left)}] {describe(source, arm_labels[source])}")
        if only_list:
            continue
        if compiled_for not in (None, structure(source.config)):
            sharing.forget()
            jax.clear_caches()  # Otherwise a long study would keep every program it has compiled.
        compiled_for = structure(source.config)
        perform(source)
    if only_list:
        return []

    in_this_shard = set(assigned)
    waiting = sum(source.scores() is None for source in needed if source not in in_this_shard)
    if waiting:
        hosts.say(
            f"Other shards have {waiting} runs and evaluations left. The last shard to finish "
            "writes the results."
        )
        return []
    return write_results(request, parts.joined(request, cells, planned))


def planned(request: Request) -> tuple[list[Arm], list[Cell]]:
    """Returns the arms of a study and their cells, without running anything."""
    design, config = request.design, request.config
    setup = Setup(str(design.config), request.overrides, request.tuned, request.out)
    agents: list[str] = list(design.methods or ())
    if design.players:
        agents += _common_players(config)
    arms = arms_of(design, config, agents)
    for key in request.overrides:
        if not design.tunes and all(key in arm.train for arm in arms):
            raise LamerError(
                f"The study {request.name} varies {key} itself. Remove --config.{key}."
            )
    return arms, setup.cells(arms, design.seeds)


def _common_players(config: Config) -> list[str]:
    """Returns the scripted players that every environment of the config has."""
    games = [GAMES[env_config.env.name] for env_config in environments(config).values()]
    return [player for player in games[0].players if all(player in game.players for game in games)]


def _check(request: Request, cells: Sequence[Cell]) -> None:
    """Refuses a key that has no effect on any arm, and tuning on any split but validation."""
    configs = list(dict.fromkeys(cell.source.config for cell in cells))
    user_keys = list(request.overrides)
    if request.is_built_in:
        user_keys.extend(request.design.vary)
    else:
        for cell in cells:
            user_keys.extend(cell.arm.train | cell.arm.test)
    for key in dict.fromkeys(user_keys):
        refuse_idle_in_all(configs, key)
    refuse_idle_in_files(request.design.config, configs)
    if not request.design.tunes:
        return
    for config in configs:
        trained = [entry.name for entry in config.trained_entries]
        for name, env_config in environments(config).items():
            split = env_config.eval.split
            if name in trained and split != "validation":
                raise LamerError(
                    f"This study would choose settings on the split {split}, which would make "
                    "later scores on that split too high. Remove eval.split, or set it to "
                    "validation."
                )


def shard_of(needed: Sequence[Source], number: int, shards: int) -> list[Source]:
    """Returns the jobs of shard `number`, which counts from 0.

    Runs are dealt out in turn, each with its evaluations, regardless of what is done already.
    """
    units = list(dict.fromkeys(_unit(source) for source in needed))
    assigned = set(units[number::shards])
    return [source for source in needed if _unit(source) in assigned]


def _unit(source: Source) -> Source:
    """Returns the run that `source` evaluates, or else `source` itself."""
    if isinstance(source, Test) and source.run:
        return source.run
    return source


def _in_order(sources: Sequence[Source]) -> list[Source]:
    """Orders jobs so that runs precede evaluations, and jobs that share programs are adjacent."""
    groups: dict[tuple, list[Source]] = {}
    for source in sorted(sources, key=lambda source: isinstance(source, Test)):
        groups.setdefault((type(source), structure(source.config)), []).append(source)
    return [source for group in groups.values() for source in group]
