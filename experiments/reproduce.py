"""Runs one of the paper's experiments: `lamer study`. See docs/studies.md."""

import sys

from lamer_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["study", *sys.argv[1:]]))
