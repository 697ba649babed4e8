"""Self-contained HTML pages. All values are escaped."""

import base64

import jinja2

from spatialcontext.visualization.tables import MAX_CELL_WIDTH, NumericCell


def _encode_data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("spatialcontext.reporting"), autoescape=True, undefined=jinja2.StrictUndefined
)
_ENVIRONMENT.filters["data_url"] = _encode_data_url
_ENVIRONMENT.tests["numeric_cell"] = lambda cell: isinstance(cell, NumericCell)
_ENVIRONMENT.tests["unbreakable"] = lambda cell: any(len(word) > MAX_CELL_WIDTH for word in cell.split())


def render_page(template_name: str, **variables: object) -> str:
    return _ENVIRONMENT.get_template(template_name).render(**variables)
