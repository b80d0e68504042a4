"""`lamer compare`."""

import json
from collections.abc import Sequence

from absl import flags

import lamer_jax
from lamer_jax import console
from lamer_jax.config.flags import flag_names, overrides_of, parse_flags, with_trust
from lamer_jax.errors import LamerError, printable


def run(args: Sequence[str]) -> None:
    options = with_trust(flags.FlagValues())
    flags.DEFINE_bool("json", False, "A JSON object for each metric.", flag_values=options)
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
        print(*map(json.dumps, rows), sep="\n")
        return
    lines = [f"A is {sides[0]}, and B is {sides[1]}.\n"]
    lines += ["| metric | A | B | A − B | 95% interval | tasks |", "|---|---|---|---|---|---|"]
    line = (
        "{metric} | {a:.3f} | {b:.3f} | {difference:+.3f} | [{low:+.3f}, {high:+.3f}] | {tasks} |"
    )
    lines += [
        ("| " + "{environment}/" * bool(row["environment"]) + line).format(**row) for row in rows
    ]
    lines.append("\nIntervals are over tasks and, if a side has several runs, over their seeds.")
    print(printable("\n".join(lines)))
