"""From `env` to an environment: the built-in games and users' own, by one door."""
