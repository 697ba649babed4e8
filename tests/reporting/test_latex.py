import shutil
import subprocess

import pytest

from spatialcontext.reporting.latex import format_latex_table
from spatialcontext.reporting.references import format_latex_citations, format_text_citations
from spatialcontext.visualization.tables import Table

requires_tex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="TeX is not installed")
SPECIAL_TABLE = Table("a", "A & B", ["a_b & c", "λ"], [[r"\input{x} 5% #1 $ ^ ~", "[1] é"]], "50%", note="<&>")
LARGE_TABLE = Table(
    "large",
    "Large",
    ["Class", *(f"A method with a long name {index}" for index in range(12))],
    [["W" * 60, *["0.123 [0.100, 0.200]"] * 12]] * 5 + [["duct", *["0.5"] * 12]] * 10,
)
LONG_TABLE = Table("long", "Long", ["Video", "AP"], [["V1", "0.5"]] * 100, "A caption. " * 30)


def run_command(command, directory):
    process = subprocess.run(
        command, cwd=directory, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
    )
    assert process.returncode == 0, process.stdout[-1500:]
    return process.stdout


def test_table_has_escaped_caption_and_cells():
    latex = format_latex_table(SPECIAL_TABLE)
    assert r"\caption{A \& B. 50\% \textless{}\&\textgreater{}}\label{tab:a}" in latex
    assert r"\textbackslash{}input\{x\} 5\% \#1" in latex


def test_split_table_keeps_every_cell():
    assert format_latex_table(LARGE_TABLE).count("0.123 {[}0.100, 0.200{]}") == 5 * 12
    assert format_latex_table(LONG_TABLE).count("V1 &") == 100


def test_only_known_markers_become_citations():
    text = "A_b [@li2026gsp] [@other]"
    assert format_latex_citations(text) == r"A\_b~\cite{li2026gsp} {[}@other{]}"
    assert format_text_citations(text) == "A_b (Li et al., 2026) [@other]"


@pytest.mark.slow
@requires_tex
@pytest.mark.parametrize("layout", ["onecolumn", "twocolumn"])
def test_tables_fit_page(tmp_path, layout):
    tables = "\\clearpage\n".join(map(format_latex_table, [SPECIAL_TABLE, LARGE_TABLE, LONG_TABLE]))
    preamble = rf"\documentclass[{layout}]{{article}}\usepackage{{booktabs,graphicx}}\sloppy"
    (tmp_path / "paper.tex").write_text(rf"{preamble}\begin{{document}}{tables}\end{{document}}")
    log = run_command(["pdflatex", "-halt-on-error", "paper"], tmp_path)
    assert "Overfull" not in log
    assert "Float too large" not in log


@pytest.mark.slow
@requires_tex
@pytest.mark.parametrize("run_name", ["detector_run", "classifier_run", "label_run"])
def test_paper_compiles(tmp_path, request, run_name):
    ignore = shutil.ignore_patterns("fold-*", "final", "cache", "controls")
    shutil.copytree(request.getfixturevalue(run_name), tmp_path, ignore=ignore, dirs_exist_ok=True)
    pdflatex = ["pdflatex", "-halt-on-error", "paper"]
    for command in (pdflatex, ["bibtex", "paper"], pdflatex):
        run_command(command, tmp_path)
    log = run_command(pdflatex, tmp_path)
    assert "undefined" not in log
    assert "Float too large" not in log
