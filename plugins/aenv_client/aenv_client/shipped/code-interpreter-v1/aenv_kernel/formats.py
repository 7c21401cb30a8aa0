"""Adds to IPython's formats: a string's own text, JSON, a data frame's columns, a figure's data."""

import datetime
import json
import math
import sys
from contextlib import suppress
from typing import Any

from IPython.core.formatters import DisplayFormatter

MAX_VALUES = 1_000_000
"""A larger frame, list or chart is shown without its data, which could exhaust the memory."""


class Formatter(DisplayFormatter):
    def format(self, obj: Any, include: Any = None, exclude: Any = None) -> tuple[Any, Any]:
        formats, metadata = super().format(obj, include, exclude)
        if formats:
            with suppress(Exception):  # the usual formats still show a value that defeats these
                formats |= _more_formats(obj)
        return formats, metadata


def _more_formats(value: Any) -> dict[str, object]:
    if type(value) is str:
        return {"text/plain": value}
    if isinstance(value, list | dict) and _is_small(value):
        text = json.dumps(value, default=_from_numpy)
        return {"application/json": json.loads(text, parse_constant=lambda _: None)}
    if _is_a(value, "pandas", "DataFrame") and value.size <= MAX_VALUES:
        return {"application/vnd.aenv.data+json": _columns(value)}
    if _is_a(value, "matplotlib.figure", "Figure"):
        from aenv_kernel.charts import describe_figure

        return {"application/vnd.aenv.chart+json": describe_figure(value)}
    return {}


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_small(value: object) -> bool:
    room, pending = MAX_VALUES, [value]
    while pending and room >= 0:
        if isinstance(each := pending.pop(), list | tuple | dict):
            if (room := room - len(each)) >= 0:
                pending += each.values() if isinstance(each, dict) else each
        elif _is_a(each, "numpy", "ndarray"):
            room -= getattr(each, "size", 0)
    return room >= 0


def _from_numpy(value: Any) -> object:
    if _is_a(value, "numpy", "generic") or _is_a(value, "numpy", "ndarray"):
        return value.tolist()
    raise TypeError


def _columns(frame: Any) -> dict[str, list[object]]:
    columns: dict[str, list[object]] = {}
    for label, column in frame.items():
        name, repeats = str(label), 0
        while name in columns:  # as pandas renames the columns of a CSV file
            repeats += 1
            name = f"{label}.{repeats}"
        cells = zip(column.tolist(), column.isna().tolist(), strict=True)
        columns[name] = [None if is_missing else _cell(each) for each, is_missing in cells]
    return columns


def _cell(value: Any) -> object:
    if _is_a(value, "numpy", "number") or _is_a(value, "numpy", "ndarray"):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, list | tuple):
        return [_cell(each) for each in value]
    if isinstance(value, dict):
        return {str(key): _cell(each) for key, each in value.items()}
    return str(value)
