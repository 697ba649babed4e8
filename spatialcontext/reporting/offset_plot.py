"""The plot of the spatial prior."""

from collections.abc import Sequence

import numpy as np
from matplotlib.patches import Ellipse, Rectangle

from spatialcontext.data.offsets import PairPrior
from spatialcontext.visualization.drawing import get_color
from spatialcontext.visualization.plots import Plot, create_plot

MAX_PANEL_COUNT = 24


def plot_offsets(pairs: Sequence[PairPrior], with_offsets: bool = False) -> Plot:
    """Plot each pair's anchor box and its Gaussians at 1 and 2 standard deviations.

    Args:
        pairs: The (dependent, anchor) pairs, each of which gets a panel.
        with_offsets: Whether to add the individual offsets. They are patient data, which shareable pages must omit.
    """
    pairs = pairs[:MAX_PANEL_COUNT]
    with create_plot(len(pairs), (2.4, 2.4), column_count=4) as plot:
        for axes, pair in zip(plot.axes, pairs, strict=True):
            axes.add_patch(Rectangle((-0.5, -0.5), 1, 1, facecolor="#eeeeee", edgecolor="#999999"))
            if with_offsets:
                axes.scatter(*np.reshape(pair.offsets, (-1, 2)).T, s=5, alpha=0.4, color=get_color(0), linewidths=0)
            for gaussian in pair.gaussians:
                x, y = gaussian.mean
                for std_count in (1, 2):
                    width, height = np.multiply(gaussian.std, 2 * std_count)
                    axes.add_patch(Ellipse((x, y), width, height, fill=False, edgecolor=get_color(1)))
            title = f"{pair.dependent[:28]}\nfrom {pair.anchor[:23]}"
            axes.set(title=title, xlabel="anchor widths", ylabel="anchor heights")
            axes.autoscale_view()
            axes.invert_yaxis()
    return plot
