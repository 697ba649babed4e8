"""LaTeX for a paper: tables that fit the page, and a document that includes everything."""

import textwrap
from collections.abc import Sequence
from itertools import batched

from spatialcontext.reporting.sections import ReportFigure
from spatialcontext.visualization.tables import MAX_CELL_WIDTH, Table

MAX_TABLE_WIDTH = 112  # Characters. A block this wide shrinks by about a tenth to fit a line of the `article` class.
MAX_FLOAT_LINES = 40  # Leaves room for the caption on a page of that class.
_ESCAPES = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$",
    "λ": r"$\lambda$", "\n": " ",
} | {character: "\\" + character for character in "&%$#_{}"}  # fmt: skip
_SHRINK_TO_LINE = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"
_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,graphicx}
\extrafloats{1000}
\begin{document}
\section*{Methods}
\input{methods}
\bibliographystyle{plain}
\bibliography{references}"""


def escape_latex(text: str) -> str:
    return text.translate(str.maketrans(_ESCAPES))


def _format_cell(cell: str, width: int, alignment: str) -> str:
    """Return the escaped `cell`, wrapped at `width` characters."""
    lines = [escape_latex(line) for line in textwrap.wrap(cell, width, break_on_hyphens=False)]
    text = r" \\ ".join(lines)
    return text if len(lines) < 2 else rf"\begin{{tabular}}[b]{{@{{}}{alignment}@{{}}}}{text}\end{{tabular}}"


def _format_tabular(block: Table, row_indices: Sequence[int]) -> str:
    alignments = "l" * block.key_column_count + "r" * (len(block.header) - block.key_column_count)
    widths = block.compute_column_widths()
    header, *rows = (
        " & ".join(map(_format_cell, row, widths, alignments, strict=True)) + r" \\"
        for row in [block.header, *(block.rows[index] for index in row_indices)]
    )
    lines = [rf"\begin{{tabular}}{{{alignments}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([_SHRINK_TO_LINE + "{%", *lines, r"\end{tabular}}\par\medskip"])


def _count_rows_per_float(blocks: Sequence[Table]) -> int:
    """Return how many rows fit in `MAX_FLOAT_LINES` when `blocks` are stacked; at least 1."""
    header_line_count = 0
    row_line_count = 0
    for block in blocks:
        wrapped_headings = map(textwrap.wrap, block.header, block.compute_column_widths(), strict=True)
        header_line_count += max(map(len, wrapped_headings)) + 2  # The rules and the gap take two lines.
        row_line_count += max(len(textwrap.wrap(cell, MAX_CELL_WIDTH)) or 1 for row in block.rows for cell in row)
    return max(1, (MAX_FLOAT_LINES - header_line_count) // row_line_count)


def format_latex_table(table: Table) -> str:
    """Return `table`, which must have rows, as `table` floats with its caption and the label `tab:KEY`.

    Columns that exceed the line continue in a block below, and rows that exceed the page in another float.
    """
    blocks = table.split_columns(MAX_TABLE_WIDTH)
    title = escape_latex(table.title)
    caption = escape_latex(" ".join(filter(None, [f"{table.title}.", table.caption, table.note])))
    lines = [r"% Requires \usepackage{booktabs,graphicx}."]
    for row_indices in batched(range(len(table.rows)), _count_rows_per_float(blocks), strict=False):
        lines += [r"\begin{table}[!htbp]", r"\centering"]
        if row_indices[0] == 0:
            lines.append(rf"\caption{{{caption}}}\label{{tab:{table.key}}}")
        else:
            lines.append(rf"\addtocounter{{table}}{{-1}}\caption{{{title} (continued).}}")
        lines.append(r"\smallskip\footnotesize")
        lines += [_format_tabular(block, row_indices) for block in blocks]
        lines.append(r"\end{table}")
    return "\n".join([*lines, ""])


def _format_figure(figure: ReportFigure) -> str:
    width = figure.plot.figure.get_figwidth()
    bounds = rf"width=\ifdim{width:.1f}in>\linewidth\linewidth\else{width:.1f}in\fi,height=0.85\textheight"
    lines = [
        r"\begin{figure}[!htbp]",
        r"\centering",
        rf"\includegraphics[{bounds},keepaspectratio]{{figures/{figure.key}.pdf}}",
        rf"\caption{{{escape_latex(f'{figure.title}. {figure.caption}')}}}\label{{fig:{figure.key}}}",
        r"\end{figure}",
    ]
    return "\n".join(lines)


def format_latex_document(tables: Sequence[Table], figures: Sequence[ReportFigure]) -> str:
    """Return a compilable document that includes the methods, the references, and every table and figure."""
    table_inputs = [rf"\input{{tables/{table.key}}}" for table in tables]
    return "\n".join([_PREAMBLE, *table_inputs, r"\clearpage", *map(_format_figure, figures), r"\end{document}", ""])
