"""The command `lamer bench env`, which times the games beside their peers."""

import contextlib
import itertools
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from absl import flags

from envs_jax.host.webshop import files, index
from lamer_jax.bench import cases, harness, report, webshop
from lamer_jax.bench.machine import describe_machine
from lamer_jax.bench.peers import MissingError
from lamer_jax.config.flags import parse_flags
from lamer_jax.errors import LamerError

_GAMES = ("sokoban", "levels", "minesweeper", "webshop")
_BATCHES = "64,1024,8192,65536"
_MAX_BATCH = 2**22
_MAX_DEVICES = 256
_MAX_SECONDS = 3600
_LONGEST_CALL = 10  # seconds
_PICTURES = (".png", ".svg", ".pdf")
_FLAGS = {
    "games": f"The games to time, separated by commas. The default is all of {','.join(_GAMES)}.",
    "batch": (
        "The batch sizes to time, separated by commas. A batch size counts the games on all "
        f"devices together. The default is {_BATCHES}."
    ),
    "devices": "The numbers of devices to time, separated by commas. The default is 1.",
    "levels": "A file of Sokoban levels for the game `levels`. By default, the levels are made up.",
    "data": "The folder of WebShop's data files.",
    "products": (
        "The sizes of the synthetic WebShop catalogues to time, separated by commas. The default "
        "is 1000, unless you give --data."
    ),
    "plot": (
        "A file in which to save a chart of the results. Its name must end in one of "
        f"{', '.join(_PICTURES)}."
    ),
}


def run(args: Sequence[str]) -> None:
    """Runs `lamer bench env` with these command-line arguments, and prints the results."""
    options = flags.FlagValues()
    flags.DEFINE_float(
        "seconds",
        1,
        "How many seconds to spend on timing each row of the table.",
        flag_values=options,
    )
    flags.DEFINE_bool(
        "peers",
        True,
        "Also time the same games in other libraries, if those are installed.",
        flag_values=options,
    )
    flags.DEFINE_bool(
        "json",
        False,
        "Print the results as one JSON object, and send the table to standard error.",
        flag_values=options,
    )
    parse_flags(args, options, _FLAGS)
    games = _games(options.games)
    catalogues = _catalogues(options.data, options.products, "webshop" in games)
    batches = _numbers("batch", _BATCHES if options.batch is None else options.batch, _MAX_BATCH)
    counts = _numbers("devices", "1" if options.devices is None else options.devices, _MAX_DEVICES)
    for batch in batches:
        for count in counts:
            if batch % count:
                raise LamerError(
                    f"--batch={batch} cannot be shared equally by {count} devices. Use a multiple "
                    f"of {count}."
                )
    if not 0 <= options.seconds <= _MAX_SECONDS:
        raise LamerError(f"--seconds is {options.seconds}: use 0 to {_MAX_SECONDS}.")
    picture = None if options.plot is None else _picture(options.plot)
    if picture and games == ["webshop"]:
        raise LamerError(
            "--plot shows only batched games, and webshop is not batched. Add another game to "
            "--games, or remove --plot."
        )
    devices = _devices(max(counts))
    try:
        levels = cases.load_levels(options.levels)
    except ValueError as error:
        raise LamerError(f"In --levels: {error}") from None

    machine = describe_machine(devices[0], "jumanji", "gym-sokoban")
    about = {
        "sokoban": "6x6, 2 boxes, generated, exact dead-end test",
        "levels": f"{len(levels):,} Sokoban level(s) of {levels.shape[0]}x{levels.shape[1]}, "
        f"{options.levels or 'made up'}, {'exact dead-end' if levels.exact else 'frozen-box'} test",
        "minesweeper": "6x6, 3 mines",
    }
    chosen = cases.cases(games, levels, options.peers)
    about = {case.game: about[case.game] for case in chosen}
    title = "{device}, {cores} CPU core(s), JAX {versions[jax]}".format(**machine)
    table = sys.stderr if options.json else sys.stdout
    heading = ["", report.HEADING] if chosen else []
    descriptions = [f"{game}: {text}" for game, text in about.items()]
    print(title, *descriptions, *heading, sep="\n", file=table)
    rows = []
    for row in _measure(chosen, batches, [devices[:count] for count in counts], options.seconds):
        rows.append(row)
        print(report.line(row), file=table, flush=True)
    ratios = report.ratios(rows)
    if ratios:
        print(
            "\nEach at its best batch size:", *map(report.ratio_line, ratios), sep="\n", file=table
        )
    shops = []
    for source in catalogues:
        shops.append(webshop.measure(source, options.seconds))
        print("", webshop.line(shops[-1]), sep="\n", file=table, flush=True)
    if options.json:
        results = {"rows": rows, "ratios": ratios, "webshop": shops}
        print(json.dumps({"machine": machine, "games": about} | results))
    if picture:
        report.plot(rows, title, picture)


def _measure(
    chosen: list[cases.Case], batches: list[int], meshes: list[list[Any]], seconds: float
) -> Iterator[report.Row]:
    """Yields a row for each measurement. A peer that cannot run is reported and skipped."""
    subjects = {}
    for case in chosen:
        try:
            subjects[case.game, case.library] = case.build()
        except MissingError as error:
            print(error, file=sys.stderr)
    try:
        for devices in meshes:
            yield from _measure_on(devices, subjects, batches, seconds)
            # A generator on the host uses no device, so it is timed only once.
            subjects = {k: v for k, v in subjects.items() if isinstance(v, harness.Subject)}
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise LamerError(
            "The device ran out of memory for the games. Use a smaller --batch."
        ) from None


def _measure_on(
    devices: list[Any], subjects: dict[tuple[str, str], Any], batches: list[int], seconds: float
) -> Iterator[report.Row]:
    """Yields the rows of all `subjects`, which are keyed by game and library, on these devices.

    A ratio may compare any two batch sizes, so all programs of one kind of work take turns.
    """
    feasible = dict.fromkeys(subjects, batches)
    for work in cases.WORKS:
        rows: list[report.Row] = []
        programs: list[harness.Program] = []
        for (game, library), subject in subjects.items():
            names = {"game": game, "library": library, "work": work}
            if isinstance(subject, harness.Subject):
                sweep = _sweep(subject, names, feasible[game, library], devices)
                feasible[game, library] = list(sweep)  # All later work begins with a reset.
                rows += [names | {"devices": len(devices), "batch": batch} for batch in sweep]
                programs += sweep.values()
            elif work == "resets":
                rows.append(names | {"devices": 1, "batch": 1})
                programs.append(harness.calls(subject))
        for row, timing in zip(rows, harness.interleave(programs, seconds), strict=True):
            yield row | timing._asdict()


def _sweep(
    subject: harness.Subject, names: report.Row, batches: list[int], devices: list[Any]
) -> dict[int, harness.Program]:
    """Compiles the work that `names` describes, and returns a program for each batch size.

    Where the work is slow, the larger batches would take hours and gigabytes, and are left out.
    """
    if names["work"] == "auto-reset":
        assert subject.auto_reset is not None
        subject = subject.auto_reset
    prepare = harness.resets if names["work"] == "resets" else harness.steps
    programs = {}
    for batch, larger in itertools.zip_longest(batches, batches[1:]):
        programs[batch] = prepare(subject, batch, devices)
        if larger and programs[batch].call() * larger / batch > _LONGEST_CALL:
            title = "{game} {work} of {library}".format(**names)
            note = (
                f"{title}: too slow for {larger:,} games, so the larger batches are skipped. To "
                f"time that size anyway, give --batch={larger}."
            )
            print(note, file=sys.stderr)
            break
    return programs


def _games(text: str | None) -> list[str]:
    """Parses `--games`."""
    games = list(_GAMES) if text is None else [name.strip() for name in text.split(",")]
    for name in games:
        if name not in _GAMES:
            raise LamerError(f"Unknown game {name!r} in --games. Choose from {', '.join(_GAMES)}.")
    return games


def _catalogues(data: str | None, products: str | None, wanted: bool) -> list[str | int]:
    """Returns the WebShop catalogues to measure: the path in `--data`, and synthetic sizes."""
    if not wanted and (data, products) != (None, None):
        raise LamerError(
            "--data and --products are for webshop, which is not in --games. Add it to --games, or "
            "remove those flags."
        )
    sizes = [] if products is None else _numbers("products", products, index.MAX_PRODUCTS)
    if data is None:
        if wanted and not sizes:
            return [1000]
        return [*sizes]
    try:
        files.find(data, human=False)
    except ValueError as error:
        raise LamerError(f"In --data: {error}") from None
    return [data, *sizes]


def _numbers(flag: str, text: str, limit: int) -> list[int]:
    """Parses a flag's comma-separated numbers from 1 to `limit`, sorted and without repeats."""
    parts = [part.strip() for part in text.split(",")]
    if not all(re.fullmatch("[1-9][0-9]{0,9}", part) and int(part) <= limit for part in parts):
        raise LamerError(
            f"--{flag} is {text!r}: use numbers from 1 to {limit}, separated by commas."
        )
    return sorted({int(part) for part in parts})


def _picture(text: str) -> Path:
    """Parses `--plot`."""
    path = Path(os.path.expanduser(text))
    if path.suffix.lower() not in _PICTURES:
        raise LamerError(f"--plot is {text!r}: use a name that ends in {', '.join(_PICTURES)}.")
    if path.is_dir() or not path.parent.is_dir():
        raise LamerError(f"--plot is {text!r}: name a file in a folder that exists.")
    return path


def _devices(count: int) -> list[Any]:
    """Returns at least `count` local devices. On a CPU, it asks JAX for that many."""
    if count > 1:
        with contextlib.suppress(RuntimeError):  # JAX has started, and has the devices it has.
            jax.config.update("jax_num_cpu_devices", count)
    devices = jax.local_devices()
    if len(devices) < count:
        raise LamerError(
            f"--devices asks for {count} devices, but JAX has {len(devices)}. Use fewer devices."
        )
    return devices
