"""Draws the experts' load."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def heat_map(rows: dict[str, Any]) -> Figure:
    """Each row holds a layer's counts, and is coloured by their ratio to its own mean."""
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator
    except ImportError as error:
        raise ImportError("a heat map needs matplotlib: pip install 'moe-router[plot]'") from error
    ratios = np.full((len(rows), max(map(len, rows.values()))), np.nan)
    for ratio, counts in zip(ratios, rows.values(), strict=True):
        if counts.any():
            ratio[: len(counts)] = counts / counts.mean()
    figure = Figure((min(6 + ratios.shape[1] / 24, 16), 1.5 + len(rows) / 6), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(ratios, aspect="auto", cmap="magma", interpolation="nearest", vmin=0)
    axes.set(xlabel="expert", ylabel="layer")
    axes.set_yticks(range(len(rows)), list(rows), fontsize="small", parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.colorbar(image, label="load over the layer's mean")
    return figure
