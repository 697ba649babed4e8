"""HTML reports, tables, figures, LaTeX and galleries."""
