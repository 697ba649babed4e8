import pytest
from matplotlib.patches import Patch

from spatialcontext.visualization.drawing import get_color
from spatialcontext.visualization.plots import create_plot


@pytest.mark.parametrize("name", ["fat", "gastrointestinal_tract"])
def test_legend_fits_the_figure(name):
    with create_plot() as plot:
        plot.add_legend([Patch() for _ in range(12)], [name] * 12)
    (legend,) = plot.figure.legends
    assert len(legend.get_texts()) == 12
    assert legend.get_window_extent().width <= plot.figure.bbox.width


def test_twenty_classes_have_distinct_colors():
    assert len(set(map(get_color, range(20)))) == 20
