"""From a config to its model and its compiled programs."""
