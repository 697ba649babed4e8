"""The bibliography, and citations. Text cites an entry with the marker `[@KEY]`, as in Pandoc."""

import re
from importlib import import_module
from typing import NamedTuple

from spatialcontext.reporting.latex import escape_latex

PACKAGE_VERSION = import_module("spatialcontext").__version__


class Reference(NamedTuple):
    citation: str  # What replaces its marker in plain text, in parentheses. May be empty.
    bibtex: str


REFERENCES = {
    "li2026gsp": Reference(
        "Li et al., 2026",
        """@misc{li2026gsp,
  author = {Li, Yunfan and Shmelev, Artem and Gupta, Himanshu},
  title = {Gaussian Spatial Priors for Anatomy-Aware Object Detection in Surgical Videos},
  year = {2026},
  note = {arXiv:2606.15049}
}""",
    ),
    "martignano_spatialcontext": Reference(
        "Martignano et al.",
        """@misc{martignano_spatialcontext,
  author = {Martignano, Antonio and Guo, Lin and Camerota, Chiara and Sacco, Alessio and Esposito, Flavio},
  title = {Injecting Textual Spatial Context into Vision-Language Models for Surgical Scene Understanding},
  note = {Under review for MIDL 2026}
}""",
    ),
    "liu2022dabdetr": Reference(
        "Liu et al., 2022",
        """@inproceedings{liu2022dabdetr,
  author = {Liu, Shilong and Li, Feng and Zhang, Hao and Yang, Xiao and Qi, Xianbiao and Su, Hang and Zhu, Jun and
            Zhang, Lei},
  title = {{DAB-DETR}: Dynamic Anchor Boxes are Better Queries for {DETR}},
  booktitle = {International Conference on Learning Representations},
  year = {2022}
}""",
    ),
    "oquab2023dinov2": Reference(
        "Oquab et al., 2023",
        """@misc{oquab2023dinov2,
  author = {Oquab, Maxime and others},
  title = {{DINOv2}: Learning Robust Visual Features without Supervision},
  year = {2023},
  note = {arXiv:2304.07193}
}""",
    ),
    "spatialcontext": Reference(
        "",
        f"""@misc{{spatialcontext,
  key = {{spatialcontext}},
  title = {{spatialcontext: Anatomy-Aware Detection and Recognition in Surgical Video}},
  note = {{Version {PACKAGE_VERSION}}}
}}""",
    ),
}
_CITATION_MARKER = re.compile(rf" \[@({'|'.join(REFERENCES)})\]")


def format_text_citations(text: str) -> str:
    """Replace each citation marker in `text` with the authors and the year."""

    def format_citation(match: re.Match[str]) -> str:
        citation = REFERENCES[match[1]].citation
        return citation and f" ({citation})"

    return _CITATION_MARKER.sub(format_citation, text)


def format_latex_citations(text: str) -> str:
    r"""Escape `text` for LaTeX, and replace each citation marker with `\cite`."""
    parts = _CITATION_MARKER.split(text)  # Text and keys alternate.
    return "".join(rf"~\cite{{{part}}}" if index % 2 else escape_latex(part) for index, part in enumerate(parts))


def format_bibtex(text: str) -> str:
    """Return the BibTeX entries that `text` cites."""
    return "\n\n".join(REFERENCES[key].bibtex for key in dict.fromkeys(_CITATION_MARKER.findall(text))) + "\n"
