import numpy as np
import pytest
import tiny

from spatialcontext import Findings
from spatialcontext.structures import masks
from spatialcontext.structures.findings import concatenate_findings


@pytest.fixture
def findings():
    findings = tiny.build_findings([[1, 2, 30, 40]], [1], [0.75], [masks.encode(np.eye(50))])
    findings.classes = ["liver", "<b>duct"]
    findings.frame_labels = {"safe": 0.25}
    return findings


def test_repr(findings):
    assert repr(findings) == "Findings by a model:\n  <b>duct 0.75 at [1, 2, 30, 40]\n  safe 0.25"
    assert repr(Findings()) == "Findings by a person:\n  none"


def test_table(findings):
    assert findings.table().iloc[0].tolist() == ["<b>duct", 0.75, 1, 2, 30, 40, 50]


def test_html_escapes_class_names(findings):
    assert "&lt;b&gt;duct" in findings._repr_html_()


def test_sort_and_concatenate_keep_instances_aligned(findings):
    other = tiny.build_findings([[5, 5, 9, 9]], [0], [0.9])
    findings.mask_logits = [np.zeros((2, 2))]
    other.mask_logits = [np.ones((2, 2))]
    merged = concatenate_findings([findings, other]).sort_by_score()
    assert merged.names == ["liver", "<b>duct"]
    assert merged.boxes[:, 0].tolist() == [5, 1]
    assert merged.outlines == [None, findings.outlines[0]]
    assert [logits.max() for logits in merged.mask_logits] == [1, 0]


def test_plot_draws_on_a_copy():
    image = np.full((200, 300, 3), 100, np.uint8)
    box = [100, 80, 220, 160]
    plotted = np.asarray(tiny.build_findings([box], [0], [0.9], [masks.from_box(box, 300, 200)]).plot(image), int)
    assert (image == 100).all()
    assert plotted[80, 150].tolist() == pytest.approx([0x1F, 0x8F, 0xE5], abs=12)
    assert 0 < np.abs(plotted[83:157, 103:217] - 100).max() < 25
    assert (plotted[40:78] == 100).all()
    assert (plotted[162:] == 100).all()
