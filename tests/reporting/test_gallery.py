import tiny

from spatialcontext.reporting.gallery import MAX_EXAMPLES, group_errors
from spatialcontext.reporting.sections import ErrorExample, ErrorKind


def build_errors(kind, count, label=0, severity=0):
    """Return `count` errors on as many frames of one video."""
    frames = [tiny.build_frame(index, 0) for index in range(count)]
    return [
        ErrorExample(kind, label, severity, frame, "", tiny.build_findings(), tiny.build_findings()) for frame in frames
    ]


def test_outright_misses_precede_localization_errors():
    errors = build_errors(ErrorKind.MISLOCALIZED_TARGET, 20, label=1, severity=9) + build_errors(ErrorKind.MISS, 32)
    (section,) = group_errors("", errors)
    assert [example.kind for example in section.examples] == [ErrorKind.MISS] * MAX_EXAMPLES
    assert section.counts == {ErrorKind.MISS: 32, ErrorKind.MISLOCALIZED_TARGET: 20}


def test_classes_alternate():
    (section,) = group_errors("", build_errors(ErrorKind.MISS, 20, severity=9) + build_errors(ErrorKind.MISS, 2, 1))
    assert [example.label for example in section.examples[:5]] == [0, 1, 0, 1, 0]


def test_frame_is_shown_once_as_its_worst_error():
    (miss,) = build_errors(ErrorKind.MISS, 1)
    confusion = miss._replace(kind=ErrorKind.CONFUSION)
    sections = group_errors("", [miss, confusion, confusion._replace(label=1)])
    assert [example.kind for section in sections for example in section.examples] == [ErrorKind.CONFUSION]
