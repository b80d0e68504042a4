"""Writes a finished study's table, figure and report, from its runs' metrics."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from etils import epath

from lamer_jax.config import Config
from lamer_jax.config.overrides import environments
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
from lamer_jax.view.comparison import SUFFIX, Comparison


def write_results(request: Request, cells: Sequence[Cell]) -> list[dict[str, Any]]:
    """Writes the files of a finished study, and prints its table. Returns the lines of its CSV."""
    from lamer_jax.studies.figures import figures

    name = request.name
    design = request.design
    out = epath.Path(request.out)
    by_arm: dict[tuple[str, str], list[Cell]] = {}
    for cell in cells:
        by_arm.setdefault((cell.arm.agent, cell.arm.condition), []).append(cell)
    all_results = [_result(arm_cells[0].arm, arm_cells, out) for arm_cells in by_arm.values()]
    results = [result for result in all_results if not result.finals[0].get("left_out")]
    returns = ["return@k"] if any(result.headline == "return" for result in results) else []
    notes = list(_setup_notes([cell.source.config for cell in cells], [*returns, *design.columns]))
    warnings = list(_result_notes(all_results, results))
    for column in design.columns:
        if not any(_has_column(result, column) for result in results):
            warnings.append(f"No evaluation has a value for eval/{column}.")

    title = f"{design.title or name}: {Path(str(design.config)).stem}"
    sections = [f"# {title}\n", tables.markdown(results, design.columns), *notes, *warnings, ""]
    optima = None
    if design.figure == "optima" and request.config.trial.ends_at_a_win:  # as the solver assumes
        optima = exploration.Optima(request.config)
    optima_table = exploration.markdown(results, optima) if optima else ""
    text = printable("\n".join(sections) + optima_table + tables.differences(results))
    lines = tables.lines(results)
    files = {f"{name}.md": text, f"{name}.csv": tables.as_csv(lines)}
    if design.tunes:
        files["tuned.yaml"] = yaml.safe_dump(tables.best(results), sort_keys=False)
    pictures = figures(design.figure, title, results, design.columns, optima)
    optima_rows, optima_note = exploration.gap_closed(results, optima) if optima else ([], "")
    comparison = Comparison(
        name=name,
        title=title,
        first=f"{results[0].headline}@1",
        last=results[0].last,
        differences=tables.paired_differences(results),
        method=tables.difference_method(results),
        scores=tables.score_rows(results, design.columns),
        scripted=[result.label for result in results if result.arm.scripted],
        notes=notes,
        warnings=warnings,
        optima=optima_rows,
        optima_note=optima_note,
        figure=pictures["svg"].decode(),
    )
    files[f"{name}{SUFFIX}"] = json.dumps(comparison.model_dump())

    earlier = parts.set_aside(request, lines)
    if earlier:
        hosts.say(f"The earlier table has results of another experiment. It is kept in {earlier}.")
    contents = {file: content.encode() for file, content in files.items()}
    contents |= {f"{name}.{suffix}": picture for suffix, picture in pictures.items()}
    write(out, contents | parts.record(request))
    hosts.show(text)
    hosts.say(f"Wrote {name}.md, {name}.csv and the figure {name}.pdf, .svg and .png to {out}.")
    if request.config.log.report:
        report = _report(comparison, cells) if hosts.leads() else ""
        write(out, {f"{name}.html": report.encode()})
        hosts.say(f"Open {out / name}.html in a browser to see the comparison.")
    if design.tunes:
        hosts.say(
            f"Give the other studies each method's best settings with --tuned={out / 'tuned.yaml'}"
        )
    return lines


def _report(comparison: Comparison, cells: Sequence[Cell]) -> str:
    """Returns the study's page, with the runs' curves and trials unless they are too many."""
    labels: dict[str, str] = {}  # by folder; empty for a run that is evaluated only under changes
    for cell in cells:
        if isinstance(cell.source, Training):
            labels[cell.source.folder] = labels.get(cell.source.folder) or cell.arm.label
        elif cell.source.run:
            labels.setdefault(cell.source.run.folder, "")
    if len(labels) > MAX_RUNS:
        note = f"This page has no curves or trials, because the study has over {MAX_RUNS} runs."
        return page([], [comparison.model_copy(update={"notes": [*comparison.notes, note]})])
    workdirs = [Workdir(folder) for folder in labels]
    by_path = {Workdir(folder).absolute: label for folder, label in labels.items()}
    return page(workdirs, [comparison], by_path)


def _result(arm: Arm, cells: Sequence[Cell], out: epath.Path) -> tables.Result:
    """Reads the stored evaluations of one arm, which has one cell for each seed."""
    curves = {cell.seed: cell.source.scores() or [] for cell in cells}
    if not all(curves.values()):
        raise LamerError(f"The results in {out} changed while the study ran. Run the study again.")
    return tables.Result(arm, curves, tuple(cell.source.outcomes() for cell in cells))


def _has_column(result: tables.Result, column: str) -> bool:
    """Returns whether the arm has a value for that column in any environment."""
    return any(result.values(metric) for metric in tables.by_environment(result, [column]))


def _setup_notes(configs: Sequence[Config], columns: Sequence[str]) -> Iterator[str]:
    """Yields the notes on the evaluations' sizes, the table's units and the starting weights."""
    sizes = []
    for config in configs:
        for name, env_config in environments(config).items():
            where = f" in {name}" if name else ""
            trials, split = env_config.eval.trials, env_config.eval.split
            sizes.append(f"{trials:,} trials for each seed{where}, on the {split} split")
    legend = (
        f"Scores are in percent, from {'; '.join(dict.fromkeys(sizes))}. "
        "± is the standard deviation over seeds. For a single seed, [ ] is the 95% interval over "
        "tasks."
    )
    if "diversity" in columns:
        legend += " Diversity is in bits."
    yield legend

    unscaled = [name for name in columns if not tables.is_share(name) and name != "diversity"]
    if unscaled:
        yield f"Not in percent: {', '.join(unscaled)}."
    origins = {config.train.init_from for config in configs} - {None}
    if len(origins) == 1:
        yield f"Every method starts from the weights of {origins.pop()}."


def _result_notes(
    all_results: Sequence[tables.Result], shown: Sequence[tables.Result]
) -> Iterator[str]:
    """Yields the notes on arms that were left out or stopped early, and on their caveats."""
    labels_by_caveat: dict[str, dict[str, None]] = {}  # The inner dicts are ordered sets.
    for result in all_results:
        cause = result.finals[0].get("left_out")
        if cause:
            yield f"Left out: {cause}"
        stops = [row["step"] for row in result.finals if row.get(STOP)]
        if stops:
            yield f"{result.label}: the callback stopped {len(stops)} run(s), at {stops}."
        for metric in tables.by_environment(result, ("failed_trials", "short_swaps")):
            count = sum(result.values(metric))
            if count:
                yield f"{result.label}: {metric} is {count}, over all seeds."
        for row in result.finals:
            # Failed trials have their own note above.
            for caveat in caveats(row | {"eval/failed_trials": 0}):
                labels_by_caveat.setdefault(caveat, {})[result.label] = None
    for caveat, labels in labels_by_caveat.items():
        yield caveat if len(labels) == len(shown) else f"{'; '.join(labels)}: {caveat}"
