"""Reads a drawn Matplotlib figure's data, in the form of the SDKs' chart classes."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy
from matplotlib import dates
from matplotlib.category import StrCategoryConverter
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.patches import PathPatch, Wedge
from matplotlib.ticker import FixedLocator

from aenv_kernel.formats import MAX_VALUES

Chart = dict[str, Any]

_UNIT = re.compile(r"\s\(([^()]+)\)\s*$|\[([^\[\]]+)\]\s*$")


def describe_figure(figure: Any) -> Chart | None:
    charts = [_describe_axes(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    title = figure.get_suptitle() or None
    if len(charts) > 1:
        return {"type": "superchart", "title": title, "elements": charts}
    return charts[0] | {"title": charts[0]["title"] or title} if charts else None


def _describe_axes(axes: Any) -> Chart:
    title = axes.get_title() or axes.get_title("left") or axes.get_title("right") or None
    if axes.name == "rectilinear":
        for read in (_pie, _bars, _boxes, _lines, _scatter):
            if chart := read(axes):
                return {"title": title, **chart}
    return {"type": "unknown", "title": title, "elements": []}


def _pie(axes: Any) -> Chart | None:
    elements = [
        {
            "label": _label(wedge, ""),
            # Matplotlib adds up the angles in single precision.
            "angle": round(abs(float(wedge.theta2 - wedge.theta1)), 4),
            "radius": float(wedge.r),
        }
        for wedge in axes.patches
        if isinstance(wedge, Wedge)
    ]
    return {"type": "pie", "elements": elements} if elements else None


def _bars(axes: Any) -> Chart | None:
    groups = [each for each in axes.containers if isinstance(each, BarContainer) and len(each)]
    if not groups:
        return None
    is_upright = groups[0].orientation != "horizontal"
    along, across = (axes.xaxis, axes.yaxis) if is_upright else (axes.yaxis, axes.xaxis)
    names, elements = _Names(along), []
    for number, group in enumerate(groups):
        for bar in group:
            start, width = (bar.get_x(), bar.get_width())
            value = bar.get_height()
            if not is_upright:
                start, width, value = bar.get_y(), value, width
            label, name = names.at(start + width / 2), _label(group, f"Group {number}")
            elements.append({"label": label, "group": name, "value": _number(value)})
    return {"type": "bar", **_titles(along, across), "elements": elements}


def _boxes(axes: Any) -> Chart | None:
    for order, along, across in ((1, axes.xaxis, axes.yaxis), (-1, axes.yaxis, axes.xaxis)):
        if elements := list(_find_boxes(axes, order, _Names(along))):
            return {"type": "box_and_whisker", **_titles(along, across), "elements": elements}
    return None


def _find_boxes(axes: Any, order: int, names: "_Names") -> Iterator[Chart]:
    """A figure keeps no record of a box plot, so this looks for its parts.

    Those are a closed outline, a whisker from the middle of each end, a median across, and a line
    of markers alone for the outliers. With `order` -1, the boxes lie on their sides.
    """
    lines = [(line, line.get_xydata()[:, ::order]) for line in _data_lines(axes)]
    outlines = [points for _, points in lines if len(points) in (5, 11)]
    outlines += [
        patch.get_path().vertices[:, ::order]
        for patch in axes.patches
        if isinstance(patch, PathPatch)
    ]
    strokes = [points for line, points in lines if len(points) == 2 and _is_joined(line)]
    for outline in outlines:
        if len(outline) < 5 or not numpy.array_equal(outline[0], outline[-1]):
            continue
        # A notch can reach beyond the quartiles, so these are the first and the opposite corner.
        left, low = outline[0]
        right, high = outline[2 if len(outline) < 11 else 5]
        middle = (left + right) / 2
        centred = [
            each for each in strokes if math.isclose(each[:, 0].mean(), middle, abs_tol=1e-9)
        ]
        whiskers = [each[:, 1] for each in centred if each[0, 0] == each[1, 0]]
        # Caps are drawn before the median, and the mean's line after it.
        across = [each[0, 1] for each in centred if each[0, 0] != each[1, 0]]
        if len(whiskers) != 2 or not across or (whiskers[0][0], whiskers[1][0]) != (low, high):
            continue
        least, most = whiskers[0][1], whiskers[1][1]
        has_caps = len(across) > 2 and across[:2] == [least, most]
        markers = [
            points[:, 1]
            for line, points in lines
            if len(points) and not _is_joined(line) and numpy.allclose(points[:, 0], middle)
        ]
        # A marker for the mean is drawn before the outliers.
        outliers = [each for each in (markers[-1] if markers else ()) if not least <= each <= most]
        yield {
            "label": names.at(middle),
            "min": _number(least),
            "first_quartile": _number(low),
            "median": _number(across[2 if has_caps else 0]),
            "third_quartile": _number(high),
            "max": _number(most),
            "outliers": [_number(each) for each in outliers],
        }


def _lines(axes: Any) -> Chart | None:
    lines = [line for line in _data_lines(axes) if len(line.get_xydata())]
    series = [(_label(line, f"Line {n}"), line.get_xydata()) for n, line in enumerate(lines)]
    return _point_chart("line", axes, series)


def _scatter(axes: Any) -> Chart | None:
    groups = [each for each in axes.collections if isinstance(each, PathCollection)]
    series = [(_label(each, f"Group {n}"), each.get_offsets()) for n, each in enumerate(groups)]
    return _point_chart("scatter", axes, series)


def _point_chart(kind: str, axes: Any, series: list[tuple[str, Any]]) -> Chart | None:
    if not 0 < sum(points.size for _, points in series) <= MAX_VALUES:
        return None
    x, y = _Scale(axes.xaxis), _Scale(axes.yaxis)
    chart = {"type": kind, **_titles(axes.xaxis, axes.yaxis)}
    for name, scale in (("x", x), ("y", y)):
        chart[f"{name}_scale"] = scale.kind
        chart[f"{name}_ticks"] = [scale.value(each) for each in scale.ticks]
        chart[f"{name}_tick_labels"] = scale.labels
    chart["elements"] = [
        {"label": label, "points": [[x.value(a), y.value(b)] for a, b in points.tolist()]}
        for label, points in series
    ]
    return chart


class _Scale:
    """An axis's ticks, and what its coordinates stand for."""

    def __init__(self, axis: Any) -> None:
        self.ticks = [float(each) for each in axis.get_majorticklocs()]
        self.labels = [each.get_text() for each in axis.get_majorticklabels()]
        self.kind = axis.get_scale()
        self._categories: dict[float, str] = {}
        self._frequency = getattr(axis, "freq", None)
        """Set where pandas has drawn a time series. The coordinates then count periods."""
        converter = axis.get_converter()
        if isinstance(converter, StrCategoryConverter):
            self.kind = "categorical"
            self._categories = {at: name for name, at in axis.units._mapping.items()}
        elif self._frequency or isinstance(axis.get_major_locator(), dates.DateLocator):
            self.kind = "datetime"

    def value(self, coordinate: float | None) -> str | float | None:
        if (number := _number(coordinate)) is None:
            return None
        if self._frequency:
            import pandas

            period = pandas.Period(ordinal=round(number), freq=self._frequency)
            return str(period.start_time.tz_localize("UTC").isoformat())
        if self.kind == "datetime":
            return str(dates.num2date(number).isoformat())
        return self._categories.get(number, number)


class _Names:
    """Names a bar or a box: by the nearest tick if ticks are names, and else by its coordinate."""

    def __init__(self, axis: Any) -> None:
        self._scale = _Scale(axis)
        is_set = isinstance(axis.get_major_locator(), FixedLocator)
        has_names = is_set or self._scale.kind == "categorical"
        ticks = zip(self._scale.ticks, self._scale.labels, strict=False)
        self._names = dict(ticks) if has_names else {}

    def at(self, coordinate: float) -> str:
        if self._names:
            nearest = min(self._names, key=lambda tick: abs(tick - coordinate))
            if abs(nearest - coordinate) <= 0.5:
                return str(self._names[nearest])
        value = self._scale.value(coordinate)
        return f"{value:.12g}" if isinstance(value, float) else str(value)


def _data_lines(axes: Any) -> list[Any]:
    """Leaves out the likes of `axhline`, whose coordinates are not data."""
    return [line for line in axes.lines if line.get_transform() == axes.transData]


def _is_joined(line: Any) -> bool:
    return bool(line.get_linestyle() != "None")


def _titles(x: Any, y: Any) -> Chart:
    titles: Chart = {}
    for name, axis in (("x", x), ("y", y)):
        unit = _UNIT.search(text := axis.get_label_text())
        titles[f"{name}_label"] = text or None
        titles[f"{name}_unit"] = unit and (unit[1] or unit[2])
    return titles


def _label(artist: Any, default: str) -> str:
    """Matplotlib's own labels start with an underscore."""
    label = str(artist.get_label() or "_")
    return default if label.startswith("_") else label


def _number(value: Any) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
