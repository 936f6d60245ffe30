"""Loaded p99s of periodic jobs beside the bare line, one panel for each background."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from schedd.trials.bench.setups import BACKGROUNDS, SETUPS
from schedd.trials.bench.summary import Row

_OURS, _OTHERS, _INK, _FAINT = "#1f6fb2", "#a9afb8", "#22262b", "#666d76"
_BARE = "#c2410c"
_LONGEST_BAR_MS = 5  # or one overloaded contender would flatten all the others


def plotted(rows: Sequence[Row]) -> list[Row]:
    """schedd as it comes, and the alternatives under the same arrivals."""
    setups = ((row, SETUPS[row.setup]) for row in rows if row.background in BACKGROUNDS)
    return [row for row, setup in setups if setup.default or (setup.baseline and not setup.poisson)]


def plot(rows: Sequence[Row], device: str, path: Path) -> None:
    names = sorted({row.setup for row in rows}, key=list(SETUPS).index)
    backgrounds = list(dict.fromkeys(row.background for row in rows))
    size = max(7.5, 1.8 + 2.9 * len(backgrounds)), 1.7 + 0.36 * len(names)
    figure = Figure(figsize=size, dpi=160, layout="constrained")
    panels = figure.subplots(1, len(backgrounds), sharey=True, squeeze=False)[0]
    for panel, background in zip(panels, backgrounds, strict=True):
        beside = [row for row in rows if row.background == background]
        beside.sort(key=lambda row: -row.loaded.p99)  # of several splits, the best is kept
        _draw(panel, {names.index(row.setup): row for row in beside})
        panel.set_title(f"beside {BACKGROUNDS[background]}", loc="left", fontsize=10, color=_INK)
    panels[0].set_yticks(range(len(names)), [SETUPS[name].label for name in names], color=_INK)
    panels[0].set_ylim(len(names) - 0.5, -1.1)  # with room for the bare line's label
    title = "ResNet-50's p99 latency at 100 Hz, beside a saturated GPU"
    figure.suptitle(title, x=0.01, ha="left", fontweight="bold", color=_INK)
    note = "ms, lower is better; lines are 95% intervals. In brackets: background throughput"
    figure.supxlabel(f"{note}.\n{device}", x=0.01, ha="left", fontsize=8, color=_FAINT)
    figure.savefig(path)


def _draw(panel: Axes, rows: dict[int, Row]) -> None:
    ends = [ms for row in rows.values() for ms in (row.loaded.p99, *(row.interval or ()))]
    bare = next((row.bare.p99 for row in rows.values() if row.bare), None)
    most = min(max([0.1, *filter(math.isfinite, ends)]), _LONGEST_BAR_MS)
    if bare is not None:
        most = max(most, bare)
        panel.axvline(bare, color=_BARE, linewidth=1, linestyle="--")
        panel.annotate(f"  bare, alone: {bare:.2f}", (bare, -0.65), fontsize=8, color=_BARE)
    for place, row in rows.items():
        p99 = row.loaded.p99
        shown, low, high = (min(ms, most) for ms in (p99, *(row.interval or (p99, p99))))
        ours = SETUPS[row.setup].transport is not None
        panel.barh(place, shown, 0.62, color=_OURS if ours else _OTHERS)
        panel.plot([low, high], [place, place], color=_INK, linewidth=0.8)
        label = f"{p99:.2f}" if math.isfinite(p99) else "missed"
        label = f"\N{RIGHTWARDS ARROW} {p99:.3g}" if most < p99 < math.inf else label
        label += "" if row.throughput is None else f"  ({row.throughput:.0%})"
        panel.annotate(
            label,
            (max(shown, high, bare or 0), place),
            xytext=(4, 0),
            textcoords="offset points",
            va="center",
            fontsize=9,
            color=_OURS if ours else _INK,
            fontweight="bold" if ours else "normal",
        )
    panel.set_xlim(0, 1.55 * most)
    panel.spines[["top", "right"]].set_visible(False)
    panel.spines[["left", "bottom"]].set_color(_OTHERS)
    panel.tick_params(axis="x", labelsize=8, colors=_FAINT)
    panel.tick_params(axis="y", length=0)
