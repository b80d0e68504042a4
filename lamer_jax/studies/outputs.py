"""Writes a finished study's table, figure and report, from its runs' metrics."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from etils import epath

from lamer_jax.config import Config
from lamer_jax.config.files import environments
from lamer_jax.distributed import hosts
from lamer_jax.errors import LamerError, printable
from lamer_jax.storage.report_page import MAX_RUNS, page
from lamer_jax.storage.results import write
from lamer_jax.storage.workdir import Workdir
from lamer_jax.studies import exploration, parts, tables
from lamer_jax.studies.arms import Arm
from lamer_jax.studies.jobs import Training
from lamer_jax.studies.plan import Cell
from lamer_jax.studies.request import Request
from lamer_jax.training.callback import STOP
from lamer_jax.view.caveats import caveats


def write_results(request: Request, cells: Sequence[Cell]) -> list[dict[str, Any]]:
    from lamer_jax.studies.figures import figure

    name, design, out = request.name, request.design, epath.Path(request.out)
    by_arm: dict[tuple[str, str], list[Cell]] = {}
    for cell in cells:
        by_arm.setdefault((cell.arm.agent, cell.arm.condition), []).append(cell)
    every = [_result(own[0].arm, own, out) for own in by_arm.values()]
    results = [result for result in every if not result.finals[0].get("left_out")]
    notes = [
        *_sizes([cell.source.config for cell in cells], design.columns),
        *_notes(every, results),
    ]
    for column in design.columns:
        if not any(r.values(m) for r in results for m in tables.by_environment(r, [column])):
            notes.append(f"No evaluation has a value for eval/{column}.")

    title = f"{design.title or name}: {Path(str(design.config)).stem}"
    sections = [f"# {title}\n", tables.markdown(results, design.columns), *notes, ""]
    optima = exploration.Optima(request.config) if design.figure == "optima" else None
    solved = exploration.markdown(results, optima) if optima else ""
    text, lines = (
        printable("\n".join(sections) + solved + tables.differences(results)),
        tables.lines(results),
    )
    files = {f"{name}.md": text, f"{name}.csv": tables.as_csv(lines)}
    if design.tunes:
        files["tuned.yaml"] = yaml.safe_dump(tables.best(results), sort_keys=False)
    picture = figure(design.figure, title, results, design.columns, optima)
    if earlier := parts.set_aside(request, lines):
        hosts.say(f"The earlier table has results of another experiment. It is kept in {earlier}.")
    contents = {file: content.encode() for file, content in files.items()}
    write(out, contents | {f"{name}.png": picture} | parts.record(request))
    hosts.show(text)
    hosts.say(f"Wrote {name}.md, {name}.csv and {name}.png to {out}.")
    runs = dict.fromkeys(cell.source.folder for cell in cells if isinstance(cell.source, Training))
    if request.config.log.report and 0 < len(runs) <= MAX_RUNS:
        report = page([*map(Workdir, runs)]) if hosts.leads() else ""
        write(out, {f"{name}.html": report.encode()})
        hosts.say(f"Their curves and trials are in {name}.html.")
    if design.tunes:
        hosts.say(
            f"Give the other studies each method's best settings with --tuned={out / 'tuned.yaml'}"
        )
    return lines


def _result(arm: Arm, cells: Sequence[Cell], out: epath.Path) -> tables.Result:
    curves = {cell.seed: cell.source.scores() or [] for cell in cells}
    if not all(curves.values()):
        raise LamerError(f"Results in {out} have changed meanwhile. Run the study again.")
    return tables.Result(arm, curves, tuple(cell.source.outcomes() for cell in cells))


def _sizes(configs: Sequence[Config], columns: Sequence[str]) -> Iterator[str]:
    sizes = dict.fromkeys(
        f"{own.eval.trials:,} trials a seed{f' in {where}' * bool(where)}, on the split "
        f"`{own.eval.split}`"
        for config in configs
        for where, own in environments(config).items()
    )
    yield (
        f"Percent of {'; '.join(sizes)}. "
        "± is the standard deviation over seeds, and [ ] is the 95% interval of a single one, over "
        "tasks." + " Diversity is in bits." * ("diversity" in columns)
    )
    if plain := [c for c in columns if not tables.is_share(c) and c != "diversity"]:
        yield f"Not in percent: {', '.join(plain)}."
    if len(origins := {config.train.init_from for config in configs} - {None}) == 1:
        yield f"Every method starts from the weights of {origins.pop()}."


def _notes(every: Sequence[tables.Result], shown: Sequence[tables.Result]) -> Iterator[str]:
    warned: dict[str, dict[str, None]] = {}  # the labels to which each caveat applies
    for result in every:
        if cause := result.finals[0].get("left_out"):
            yield f"Left out: {cause}"
        if stops := [row["step"] for row in result.finals if row.get(STOP)]:
            yield f"{result.label}: the callback stopped {len(stops)} run(s), at {stops}."
        for metric in tables.by_environment(result, ("failed_trials", "short_swaps")):
            if count := sum(result.values(metric)):
                yield f"{result.label}: {metric} is {count}, over all seeds."
        for row in result.finals:
            for caveat in caveats(row | {"eval/failed_trials": 0}):
                warned.setdefault(caveat, {})[result.label] = None
    for caveat, labels in warned.items():
        yield caveat if len(labels) == len(shown) else f"{'; '.join(labels)}: {caveat}"
