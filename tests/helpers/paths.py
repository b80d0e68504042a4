"""Where the repository is, whichever folder a test runs in."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
ON_PATH = {"PYTHONPATH": str(ROOT)}  # With this variable, a subprocess can import `tests.helpers`.
