"""`python -m lamer_jax` is `lamer`."""

import sys

from lamer_jax.cli.main import main

sys.exit(main())
