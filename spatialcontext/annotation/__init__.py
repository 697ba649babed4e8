"""Frame sampling, pre-labels and the label audit."""
