"""Runs a script of `experiments/` as a command."""

import signal
import sys
from collections.abc import Callable

from lamer_jax.errors import LamerError


def run_script(main: Callable[[list[str]], None], usage: str | None) -> None:
    """Calls `main` with the command line's arguments, or prints `usage` for `--help` or `-h`.

    A `LamerError` ends the process with its message and status 2, and Ctrl-C with status 130.
    """
    args = sys.argv[1:]
    if "--help" in args or "-h" in args:
        print(usage)
        return
    try:
        main(args)
    except LamerError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
