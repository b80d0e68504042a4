"""Trains a model. This script is the same as `lamer train`.

Usage: python experiments/run.py --config=minesweeper_tiny
"""

import sys

from lamer_jax.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    sys.exit(main())
