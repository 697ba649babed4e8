"""The run directory, with its typed settings and records."""
