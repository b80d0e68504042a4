"""The compiled trial: from task keys to `Trials`."""
