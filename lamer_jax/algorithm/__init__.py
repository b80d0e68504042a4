"""From a config to pure functions: `build` makes an `Algorithm`. Nothing here writes a file."""
