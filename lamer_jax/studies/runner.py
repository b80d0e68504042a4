"""Does what is left of a study."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lamer_jax.config.files import entries, environments
from lamer_jax.config.games import GAMES
from lamer_jax.config.loading import refuse_idle_in_all, refuse_idle_in_files
from lamer_jax.config.mix import MIX
from lamer_jax.config.scalars import structure
from lamer_jax.distributed import backends, cluster, hosts
from lamer_jax.errors import LamerError
from lamer_jax.experiment.startup import Reuse
from lamer_jax.studies import parts
from lamer_jax.studies.arms import Arm, arms_of
from lamer_jax.studies.design import BUILT_IN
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
    """Runs what is left of a study: a built-in one, a file, or with no `source` a plain sweep.

    `config` is a preset or a file, and `vary` has the values of each key to sweep. Returns the
    lines of the study's CSV, one for each arm and seed; or none while other shards have work left.
    For `trust_remote_code` see `load_config`.
    """
    request = requested(
        source, config, vary, methods, seeds, overrides, out, tuned, shard, trust_remote_code
    )
    return run_study(request)


def run_study(request: Request, only_list: bool = False) -> list[dict[str, Any]]:
    """With several processes, each calls this alike."""
    cluster.join(request.config.cluster)
    backends.start()
    _, cells = planned(request)
    _check(request, cells)
    forget_digests()
    sources = [cell.source for cell in cells]
    tested = [source.run for source in sources if isinstance(source, Test) and source.run]
    needed = list(dict.fromkeys([*tested, *sources]))
    (number, shards), own = request.shard, shard_of(needed, *request.shard)
    left = [source for source in own if source.scores() is None]
    whole = f"The study {request.name}" + f", in shard {number}/{shards}," * (shards > 1)
    hosts.say(f"{whole} needs {len(own)} runs and evaluations, of which {len(left)} are left.")
    with contextlib.closing(Reuse()) as reuse:
        for done, source in enumerate(_in_order(left), 1):
            hosts.say(f"[{done}/{len(left)}] {describe(source)}")
            if not only_list:
                perform(source, reuse)
    if only_list:
        return []
    mine = set(own)
    if waiting := sum(source.scores() is None for source in needed if source not in mine):
        hosts.say(f"Other shards have {waiting} left. The last to finish writes the results.")
        return []
    return write_results(request, parts.joined(request, cells, planned))


def planned(request: Request) -> tuple[list[Arm], list[Cell]]:
    design, config = request.design, request.config
    setup = Setup(str(design.config), request.overrides, request.tuned, request.out)
    first, *others = (GAMES[own.env.name].players for own in environments(config).values())
    players = [player for player in first if all(player in each for each in others)]
    arms = arms_of(design, config, [*(design.methods or ()), *players * design.players])
    for key in request.overrides:
        if not design.tunes and all(key in arm.train for arm in arms):
            raise LamerError(
                f"The study {request.name} varies {key} itself. Remove --config.{key}."
            )
    return arms, setup.cells(arms, design.seeds)


def _check(request: Request, cells: Sequence[Cell]) -> None:
    """Refuses a key that has no effect on any arm, and tuning on any split but validation."""
    configs = list(dict.fromkeys(cell.source.config for cell in cells))
    own_keys = (key for cell in cells for key in cell.arm.train | cell.arm.test)
    is_built_in = request.name.partition("-")[0] in BUILT_IN
    for key in dict.fromkeys(
        [*request.overrides, *(request.design.vary if is_built_in else own_keys)]
    ):
        refuse_idle_in_all(configs, key)
    refuse_idle_in_files(request.design.config, configs)
    for config in configs if request.design.tunes else ():
        trained = [entry.name for entry in entries(config, MIX)] or [""]
        for name, own in environments(config).items():
            if name in trained and own.eval.split != "validation":
                raise LamerError(
                    f"This study would choose settings on the split {own.eval.split}, whose score "
                    "would then be too high. Remove eval.split, or set it to validation."
                )


def shard_of(needed: Sequence[Source], number: int, shards: int) -> list[Source]:
    """Runs are dealt out in turn, each with its evaluations, whatever is done already."""
    units = dict.fromkeys(map(_unit, needed))
    mine = set(list(units)[number::shards])
    return [source for source in needed if _unit(source) in mine]


def _unit(source: Source) -> Source:
    return source.run or source if isinstance(source, Test) else source


def _in_order(sources: Sequence[Source]) -> list[Source]:
    """Runs before evaluations, and those with the same programs in a row."""
    groups: dict[tuple, list[Source]] = {}
    for source in sorted(sources, key=lambda source: isinstance(source, Test)):
        groups.setdefault((type(source), structure(source.config)), []).append(source)
    return [source for group in groups.values() for source in group]
