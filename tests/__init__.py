"""The tests. Their folders mirror the source's packages."""
