"""Runs one of the paper's experiments. This script is the same as `lamer study`."""

import sys

from lamer_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["study", *sys.argv[1:]]))
