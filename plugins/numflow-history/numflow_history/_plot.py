"""Draws a history's curves."""

from __future__ import annotations

import io
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from numflow_history._formats import Row

_MOST_PANELS = 36
_LONGEST_TITLE = 40
_LARGEST = 1e100  # Matplotlib's arithmetic for axes overflows well before float64 does.


def png_of(rows: Iterable[Row]) -> bytes:
    """A PNG image with one panel for each tag, in the order in which the tags first appear."""
    curves = defaultdict(list)
    for row in rows:
        curves[row.tag].append((row.step, row.value))
    tags = list(curves)[:_MOST_PANELS]
    columns = math.ceil(math.sqrt(len(tags))) if len(tags) > 3 else len(tags)
    lines = math.ceil(len(tags) / columns)
    # pyplot is avoided: it would choose a back end for the whole process, and keep the figure.
    figure = Figure((4.5 * columns, 3.2 * lines), dpi=110, layout="constrained")
    if len(tags) < len(curves):
        figure.suptitle(f"The first {len(tags)} of {len(curves)} tags")
    for index, tag in enumerate(tags):
        shared = figure.axes[0] if index else None
        _draw(figure.add_subplot(lines, columns, index + 1, sharex=shared), tag, curves[tag])
    png = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Glyph .* missing from"
        )  # Such a glyph is drawn as a box.
        figure.savefig(png, format="png")
    return png.getvalue()


def _draw(axes: Axes, tag: str, points: list[tuple[int, float]]) -> None:
    """Draws one curve. A value that is NaN or too large is marked by a cross at the top."""
    steps, values = np.array(points, np.float64).T
    is_drawn = np.abs(values) < _LARGEST
    axes.plot(steps, np.where(is_drawn, values, np.nan), marker="." if len(steps) <= 50 else "")
    if not is_drawn.all():
        lost, top = steps[~is_drawn], axes.get_xaxis_transform()
        axes.plot(lost, np.full(len(lost), 0.97), "rx", transform=top, label="NaN or too large")
        axes.legend(loc="lower right")
    drawn = values[is_drawn]
    if drawn.size and 0 < 100 * drawn.min() < drawn.max():
        axes.set_yscale("log")
    axes.set_title(_title(tag), parse_math=False, usetex=False)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)


def _title(tag: str) -> str:
    """`tag` with its control characters escaped, and its start cut off if it is long."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in tag)
    return text if len(text) <= _LONGEST_TITLE else f"…{text[1 - _LONGEST_TITLE :]}"
