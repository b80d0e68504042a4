"""The tools that work on a config or a run, other than training."""
