"""Drawing, fonts, plots and text tables."""
