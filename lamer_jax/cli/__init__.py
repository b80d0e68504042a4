"""The `lamer` command."""
