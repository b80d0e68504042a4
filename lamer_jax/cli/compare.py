"""`lamer compare`: prints the paired differences between two agents."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from absl import flags

import lamer_jax
from lamer_jax import console
from lamer_jax.config.flags import flag_names, overrides_of, parse_flags, with_trust
from lamer_jax.errors import LamerError, printable


def run(args: Sequence[str]) -> None:
    """Runs `lamer compare` with the arguments that follow the command's name."""
    options = with_trust(flags.FlagValues())
    flags.DEFINE_bool(
        "json",
        False,
        "Print one JSON object for each metric instead of a table.",
        flag_values=options,
    )
    overridden = [name for name in flag_names(args) if name.startswith("config.")]
    sides = parse_flags(args, options, dict.fromkeys(overridden, ""), most_arguments=2)
    if len(sides) < 2:
        raise LamerError("Name two workdirs or Parquet files, as in `lamer compare runs/a runs/b`.")
    overrides = overrides_of(options, overridden)
    with console.output_diverted():
        rows = lamer_jax.compare(
            sides[0], sides[1], overrides, trust_remote_code=options.trust_remote_code
        )
    if options.json:
        print("\n".join(json.dumps(row) for row in rows))
        return
    lines = [
        f"A is {sides[0]}, and B is {sides[1]}.\n",
        "| metric | A | B | A − B | 95% interval | tasks |",
        "|---|---|---|---|---|---|",
        *(_table_row(row) for row in rows),
        (
            "\nEach interval covers the variation between tasks. If a side has several runs, the "
            "interval also covers the variation between their seeds."
        ),
    ]
    print(printable("\n".join(lines)))


def _table_row(row: Mapping[str, Any]) -> str:
    """Returns the comparison of one metric as a row of a Markdown table."""
    metric = f"{row['environment']}/{row['metric']}" if row["environment"] else row["metric"]
    return (
        f"| {metric} | {row['a']:.3f} | {row['b']:.3f} | {row['difference']:+.3f} "
        f"| [{row['low']:+.3f}, {row['high']:+.3f}] | {row['tasks']} |"
    )
