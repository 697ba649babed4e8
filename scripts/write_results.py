"""Generate the tables of docs/results.md from the scores saved in docs/scores.

Each table is between `<!-- FILE TABLE -->` and `<!-- end -->`. FILE is a study's `results.json` or the output of
`compare --json`, and TABLE is a key of `TABLE_BUILDERS`.
"""

import re
from pathlib import Path

from spatialcontext.files import read_json
from spatialcontext.metrics.evaluator import Scores
from spatialcontext.tasks.registry import TASKS
from spatialcontext.visualization.tables import Table, format_interval, format_number

PAGE_PATH = Path(__file__).parent.parent / "docs" / "results.md"


def _format_score(scores: Scores, key: str) -> str:
    if key not in scores:
        return "not measured"
    interval = scores["intervals"].get(key)
    return format_number(scores[key]) + (f" {format_interval(interval)}" if interval else "")


def _build_metric_table(results: Scores) -> Table:
    """Return a row for each metric, with its interval if it has one."""
    columns = TASKS[results["task"]].evaluator.columns
    methods = results["systems"]
    rows = [[name, *(_format_score(scores, key) for scores in methods.values())] for key, name in columns.items()]
    return Table("", "", ["Metric", *methods], rows)


def _build_method_table(results: Scores) -> Table:
    """Return a row for each method, with means and standard deviations over folds."""
    columns = TASKS[results["task"]].evaluator.columns
    methods = results["systems"]
    keys = [key for key in columns if all(key in scores for scores in methods.values())]
    rows = [
        [name, *(format_number(scores[key], scores["std"][key]) for key in keys)] for name, scores in methods.items()
    ]
    return Table("", "", ["Method", *(columns[key] for key in keys)], rows)


TABLE_BUILDERS = {"measures": _build_metric_table, "systems": _build_method_table}


def _render_table(marker: re.Match[str]) -> str:
    file_name, table_name = marker.groups()
    table = TABLE_BUILDERS[table_name](read_json(PAGE_PATH.parent / "scores" / file_name))
    return f"<!-- {file_name} {table_name} -->\n{table.to_markdown(str)}\n<!-- end -->"


def render() -> str:
    """Return the page with every table regenerated."""
    return re.sub(r"<!-- (\S+\.json) (\w+) -->.*?<!-- end -->", _render_table, PAGE_PATH.read_text("utf-8"), flags=re.S)


if __name__ == "__main__":
    PAGE_PATH.write_text(render(), "utf-8")
