"""Writing the shareable `report.html`, the private `gallery.html`, and the tables, figures and methods of a paper."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from spatialcontext.files import write_atomically, write_text
from spatialcontext.reporting.case_figure import render_case_figure, select_case_examples
from spatialcontext.reporting.controls import find_control_comparisons
from spatialcontext.reporting.figures import build_figures, merge_fold_priors
from spatialcontext.reporting.gallery import (
    OodFilter,
    collect_predicted_ood_frames,
    encode_error_example,
    select_worst_errors,
)
from spatialcontext.reporting.latex import format_latex_document, format_latex_table
from spatialcontext.reporting.methods_paragraph import format_methods_paragraph
from spatialcontext.reporting.offset_plot import plot_offsets
from spatialcontext.reporting.overview import format_overview, select_glossary_terms
from spatialcontext.reporting.pages import render_page
from spatialcontext.reporting.references import format_bibtex, format_latex_citations, format_text_citations
from spatialcontext.reporting.sections import ReportFigure, ReportSections
from spatialcontext.reporting.summary import Analysis, Summary, format_headline, join_with_and
from spatialcontext.reporting.tables import build_tables
from spatialcontext.reporting.video_tables import build_video_tables
from spatialcontext.visualization.tables import Table


def _write_paper_files(
    output_directory: Path, tables: Sequence[Table], figures: Sequence[ReportFigure], methods: str
) -> None:
    for table in tables:
        write_text(output_directory / "tables" / f"{table.key}.csv", table.to_csv())
        write_text(output_directory / "tables" / f"{table.key}.tex", format_latex_table(table))
    for figure in figures:
        for suffix, content in (("svg", figure.plot.svg), ("pdf", figure.plot.pdf)):
            path = output_directory / "figures" / f"{figure.key}.{suffix}"
            with write_atomically(path, flush=False) as temporary_path:
                temporary_path.write_bytes(content)
    write_text(output_directory / "paper.tex", format_latex_document(tables, figures))
    write_text(output_directory / "methods.tex", format_latex_citations(methods) + "\n")
    write_text(output_directory / "references.bib", format_bibtex(methods))


def _write_gallery(
    output_directory: Path, analysis: Analysis, sections: ReportSections, alias_table: Table, ood_filter: OodFilter
) -> None:
    """Write the two files that show patient frames."""
    names = [method.name for method in analysis.featured_methods]
    gallery = [
        section for method in analysis.featured_methods for section in select_worst_errors(analysis, method, sections)
    ]
    shown_frames = {example.frame for section in gallery for example in section.examples}
    drawn_frames = {frame for frame in shown_frames if frame.image}
    case_examples = {} if sections.is_classification else select_case_examples(analysis)
    case_frames = {example.frame for example in case_examples.values()}
    ood_frames = collect_predicted_ood_frames(analysis) | ood_filter(drawn_frames | case_frames)
    if case_examples:
        with write_atomically(output_directory / "gallery.pdf", flush=False) as temporary_path:
            temporary_path.write_bytes(render_case_figure(analysis, case_examples, ood_frames))
    priors = merge_fold_priors(analysis.methods[0])
    page = render_page(
        "gallery.html",
        title=f"Errors of {join_with_and(names)}",
        method_names=names,
        sections=gallery,
        missing_image_count=len(shown_frames - drawn_frames),
        encode_example=partial(encode_error_example, ood_frames=ood_frames),
        offsets_plot=priors and plot_offsets(priors, with_offsets=True),
        alias_table=alias_table,
        is_synthetic=analysis.dataset.synthetic,
        has_case_figure=bool(case_examples),
    )
    write_text(output_directory / "gallery.html", page)


def write_report(
    output_directory: Path, analysis: Analysis, summary: Summary, ood_filter: OodFilter, sections: ReportSections
) -> None:
    """Write `report.html`, `gallery.html`, `gallery.pdf`, `paper.tex` and the files that it includes.

    Args:
        output_directory: Where the files are written.
        analysis: The dataset and the matched predictions.
        summary: The result of `summarize_analysis(analysis)`.
        ood_filter: Selects the frames that the gallery blurs.
        sections: The report sections of the task that `analysis` was scored as.
    """
    video_table, alias_table = build_video_tables(analysis)
    tables = [*build_tables(analysis, summary, sections), video_table]
    figures = list(build_figures(analysis, summary, sections))
    methods = format_methods_paragraph(analysis, summary, sections)
    _write_paper_files(output_directory, tables, figures, methods)

    control_comparisons = list(find_control_comparisons(analysis, summary, sections))
    controls = {comparison.control_name: comparison.control.description for comparison in control_comparisons}
    headline, *conclusions = format_headline(summary)
    texts = [methods, sections.metric_explanation, headline, *conclusions, *summary.notes, *controls.values()]
    texts += [f"{table.caption} {table.to_text()}" for table in tables]
    texts += [figure.caption for figure in figures]
    report = render_page(
        "report.html",
        title=f"{sections.title} report{' (synthetic data)' if analysis.dataset.synthetic else ''}",
        overview=format_overview(analysis, summary, sections, control_comparisons),
        controls=controls,
        glossary=select_glossary_terms(" ".join(texts)),
        metric_explanation=sections.metric_explanation,
        headline=headline,
        conclusions=conclusions,
        summary=summary,
        tables=tables,
        figures=figures,
        format_latex_table=format_latex_table,
        methods=format_text_citations(methods),
        latex_methods=format_latex_citations(methods),
        bibtex=format_bibtex(methods),
    )
    write_text(output_directory / "report.html", report)
    _write_gallery(output_directory, analysis, sections, alias_table, ood_filter)
