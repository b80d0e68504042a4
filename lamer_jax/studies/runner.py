"""Does what is left of a study, and writes its table and figure from the runs' metrics."""

from collections.abc import Sequence
from pathlib import Path

import yaml
from etils import epath

from lamer_jax.config.files import environments
from lamer_jax.config.games import GAMES
from lamer_jax.distributed import hosts
from lamer_jax.errors import LamerError, printable
from lamer_jax.storage.results import write
from lamer_jax.studies import exploration, tables
from lamer_jax.studies.catalogue import STUDIES, Arm
from lamer_jax.studies.jobs import Test, describe, forget_digests, perform
from lamer_jax.studies.plan import Cell, Setup
from lamer_jax.training.callback import STOP
from lamer_jax.view.caveats import caveats


def run_study(
    name: str, setup: Setup, methods: Sequence[str], seeds: Sequence[int], only_list: bool = False
) -> None:
    """With several processes, each calls this alike."""
    study, config = STUDIES[name], setup.config()
    first, *others = (GAMES[own.env.name].players for own in environments(config).values())
    players = [player for player in first if all(player in each for each in others)]
    arms = study.arms(config, [*methods, *players * study.players])
    for key in setup.overrides:
        if name != "tune" and all(key in arm.train for arm in arms):
            raise LamerError(f"The study {name} varies {key} itself. Remove --config.{key}.")
    forget_digests()
    cells = setup.cells(arms, seeds)
    sources = [cell.source for cell in cells]
    tested = [source.run for source in sources if isinstance(source, Test) and source.run]
    needed = list(dict.fromkeys([*tested, *sources]))
    left = [source for source in needed if source.scores() is None]
    hosts.say(
        f"The study {name} needs {len(needed)} runs and evaluations, of which {len(left)} are left."
    )
    for number, source in enumerate(left, 1):
        hosts.say(f"[{number}/{len(left)}] {describe(source)}")
        if not only_list:
            perform(source)
    if not only_list:
        _write(name, setup, arms, cells)


def _write(name: str, setup: Setup, arms: Sequence[Arm], cells: Sequence[Cell]) -> None:
    from lamer_jax.studies.figures import figure

    study, out, results, notes = STUDIES[name], epath.Path(setup.out), [], []
    warned: dict[str, dict[str, None]] = {}  # the labels to which each caveat applies
    for arm in arms:
        curves = {cell.seed: cell.source.scores() or [] for cell in cells if cell.arm is arm}
        if not all(curves.values()):
            raise LamerError(f"Results in {out} have changed meanwhile. Run the study again.")
        outcomes = tuple(cell.source.outcomes() for cell in cells if cell.arm is arm)
        result = tables.Result(arm, curves, outcomes)
        if cause := result.finals[0].get("left_out"):
            notes.append(f"Left out: {cause}")
        else:
            results.append(result)
        if stops := [row["step"] for row in result.finals if row.get(STOP)]:
            notes.append(f"{result.label}: the callback stopped {len(stops)} run(s), at {stops}.")
        for metric in tables.by_environment(result, ("failed_trials", "short_swaps")):
            if count := sum(result.values(metric)):
                notes.append(f"{result.label}: {metric} is {count}, over all seeds.")
        for row in result.finals:
            for caveat in caveats(row | {"eval/failed_trials": 0}):
                warned.setdefault(caveat, {})[result.label] = None
    for caveat, labels in warned.items():
        notes.append(caveat if len(labels) == len(results) else f"{'; '.join(labels)}: {caveat}")

    title = f"{study.title}: {Path(setup.source).stem}"
    config = cells[0].source.config
    if config.train.init_from:
        notes.append(f"Every method starts from the weights of {config.train.init_from}.")
    sizes = (
        f"{own.eval.trials:,} trials a seed{f' in {where}' * bool(where)}, on the split "
        f"`{own.eval.split}`"
        for where, own in environments(config).items()
    )
    notes.insert(
        0,
        f"Percent of {'; '.join(sizes)}. "
        "± is the standard deviation over seeds, and [ ] is the 95% interval of a single one, over "
        "tasks." + " Diversity is in bits." * ("diversity" in study.columns),
    )
    parts = [f"# {title}\n", tables.markdown(results, study.columns), *notes, ""]
    optima = exploration.Optima(setup.config()) if name == "exploration" else None
    solved = exploration.markdown(results, optima) if optima else ""
    text = printable("\n".join(parts) + solved + tables.differences(results))
    files = {f"{name}.md": text, f"{name}.csv": tables.as_csv(results)}
    if name == "tune":
        files["tuned.yaml"] = yaml.safe_dump(tables.best(results), sort_keys=False)
    encoded = {file: content.encode() for file, content in files.items()}
    write(out, encoded | {f"{name}.png": figure(name, title, results, optima)})
    hosts.show(text)
    hosts.say(f"Wrote {name}.md, {name}.csv and {name}.png to {out}.")
    if name == "tune":
        hosts.say(
            f"Give the other studies each method's best settings with --tuned={out / 'tuned.yaml'}"
        )
