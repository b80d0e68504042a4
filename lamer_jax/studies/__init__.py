"""The paper's experiments: which runs each needs, running them, and their tables and figures."""
