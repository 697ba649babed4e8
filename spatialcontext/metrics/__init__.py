"""Matching, metrics, thresholds and the bootstrap. Nothing here depends on a run, a model or a report."""
