"""`python -m benchmarks.page [RESULTS]` brings docs/performance.md and its plot up to date.

RESULTS is the report of `python -m benchmarks`. Its rows replace the page's rows with the same
measure and peer; a report on Firecracker changes only the section on microVMs. The page's first
table, the summary, then gets its figures from the detailed tables, and the plot is drawn from it.
"""

import argparse
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).parents[1] / "docs/performance.md"
PLOT = PAGE.with_suffix(".svg")

_SUMMARY_ROW = re.compile(r"^\| ([^|]+) \| ([^|]+) \| ([^|]+) \| ([^|]+) \| ([\d.]+) \|$", re.M)
_DETAILED_ROW = re.compile(r"^\| [^|]+ \| \d+ (?:\|[^|\n]*){5}\|$", re.M)
_MICROVMS, _ON_FIRECRACKER = "\n## MicroVMs\n", "\n| VMM | firecracker "
# Mid-tones, which stand out on a light page and on a dark one.
_TEXT, _FASTER, _SLOWER = "#7a7a7a", "#2f81d6", "#d9731a"


class SummaryRow(NamedTuple):
    measure: str
    ours: str
    peer: str
    theirs: str
    ratio: str


def _cells(row: str) -> list[str]:
    return [cell.strip() for cell in row.split("|")[1:-1]]


def _lead(page: str) -> str:
    """The text before the first section. Later tables may have the summary's shape."""
    return page.partition("\n## ")[0]


def _name_of_detailed(row: str) -> tuple[str, str]:
    measure, _, _, peer, *_ = _cells(row)
    return measure, peer


def with_results(page: str, results: str) -> tuple[str, list[str]]:
    """The page with the rows of `results` in it, and the rows that have no place there."""
    new = defaultdict(list)  # some names recur, and are then matched in order
    for row in _DETAILED_ROW.findall(results):
        new[_name_of_detailed(row)].append(row.replace("MISSED", "**missed**"))

    def replace(old: re.Match[str]) -> str:
        rows = new[_name_of_detailed(old[0])]
        return rows.pop(0) if rows else old[0]

    start = page.index(_MICROVMS) if _ON_FIRECRACKER in results else 0
    page = page[:start] + _DETAILED_ROW.sub(replace, page[start:])
    return page, [row for rows in new.values() for row in rows]


def with_current_summary(page: str) -> str:
    """The page with the medians and ratios of its detailed tables copied into its summary."""
    detailed = {_name_of_detailed(row): row for row in _DETAILED_ROW.findall(page)}

    def replace(old: re.Match[str]) -> str:
        measure, _, ours, peer, theirs, ratio, _ = _cells(detailed[old[1], old[3]])
        ours, theirs = (re.sub(r" / [\d.]+", "", figures) for figures in (ours, theirs))
        return f"| {measure} | {ours} | {peer} | {theirs} | {ratio} |"

    lead = _lead(page)
    return _SUMMARY_ROW.sub(replace, lead) + page.removeprefix(lead)


def summary(page: str) -> list[SummaryRow]:
    """The summary's rows, without Markdown's backticks."""
    return [SummaryRow(*cells) for cells in _SUMMARY_ROW.findall(_lead(page).replace("`", ""))]


def describe(rows: Sequence[SummaryRow]) -> str:
    """The plot in words. The SVG holds this text, so a test can tell that the plot is stale."""
    return "\n".join("{}: {}; {}: {}; ratio {}".format(*row) for row in rows)


def draw(rows: Sequence[SummaryRow], path: Path) -> None:
    from matplotlib import pyplot  # the dependency group `plot`

    colours = ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color")
    # With a fixed salt and no date, the same figures give the same file.
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "aenv", "font.size": 10})
    pyplot.rcParams.update(dict.fromkeys(colours, _TEXT))
    figure, axes = pyplot.subplots(figsize=(9, 0.9 + 0.45 * len(rows)), layout="constrained")
    ratios = [float(row.ratio) for row in rows]
    labels = [f"{row.measure}\npeer: {row.peer}" for row in rows]
    axes.barh(labels, ratios, 0.6, color=[_FASTER if ratio <= 1 else _SLOWER for ratio in ratios])
    for place, row in enumerate(rows):  # in a column on the right, clear of the dashed line
        axes.text(1, place, row.ratio, transform=axes.get_yaxis_transform(), va="center")
    axes.axvline(1, color=_TEXT, linestyle="--", linewidth=1)
    axes.set_xlim(0, 1.05 * max(1, *ratios))
    axes.set_xlabel("aenv's median time ÷ the peer's. Shorter is faster; 1 is equal.")
    axes.invert_yaxis()
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    metadata = {"Description": describe(rows), "Date": None, "Creator": None}
    figure.savefig(path, transparent=True, metadata=metadata)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.page", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, metavar="RESULTS")
    results = parser.parse_args().results
    page, unplaced = with_results(PAGE.read_text(), results.read_text() if results else "")
    page = with_current_summary(page)
    draw(summary(page), PLOT)
    PAGE.write_text(page)
    if unplaced:
        print("The page has no row with the measure and peer of these:", *unplaced, sep="\n")


if __name__ == "__main__":
    main()
