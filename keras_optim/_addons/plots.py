"""The picture behind `OptimizerMonitor.plot`."""

from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any

import numpy as np

_TITLES = {
    "gradient_norm": "Gradient norm at the epoch's end",
    "update_ratio": "Move in the epoch, over the weight's norm",
}


def by_layer(measures: Mapping[str, Mapping[str, Sequence[float]]]) -> Any:
    """A heat map for each measure: weights down, and epochs across."""
    try:
        import matplotlib
        from matplotlib import colors
        from matplotlib import figure
        from matplotlib import ticker
    except ImportError as error:
        raise ImportError(
            "`plot()` needs matplotlib: `pip install matplotlib`."
        ) from error
    paths = list(measures["gradient_norm"])
    picture = figure.Figure((11, 1.6 + 0.22 * len(paths)), layout="constrained")
    palette = matplotlib.colormaps["viridis"].with_extremes(
        bad="red", under="lightgray"
    )
    panels = picture.subplots(1, len(measures), sharey=True)
    for axes, (name, series) in zip(panels, measures.items()):
        epochs = max(map(len, series.values()))
        values = np.array(
            [[0] * (epochs - len(x)) + list(x) for x in series.values()]
        )
        shown = values[np.isfinite(values) & (values > 0)]
        low, high = (shown.min(), shown.max()) if shown.size else (1, 1)
        image = axes.imshow(
            np.where(values == 0, low / 1e3, values),
            palette,
            colors.LogNorm(low / 1.5, high * 1.5),
            aspect="auto",
            extent=(0.5, epochs + 0.5, len(paths) - 0.5, -0.5),
        )
        axes.set(title=_TITLES[name], xlabel="Epoch")
        axes.xaxis.set_major_locator(
            ticker.MaxNLocator(integer=True, min_n_ticks=1)
        )
        axes.set_yticks(range(len(paths)), paths, parse_math=False)
        if shown.size:
            picture.colorbar(image, ax=axes)
    picture.suptitle("Red is not finite, and gray is 0", fontsize="medium")
    return picture
