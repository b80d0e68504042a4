"""Opens the environment that `env` describes, built-in or a user's, and lists its tasks."""
