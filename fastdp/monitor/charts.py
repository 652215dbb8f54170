"""The report's charts, as SVG."""

import contextlib
import io
import warnings
from collections.abc import Iterator

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastdp.messages import printable

# Steps and values.
Curve = tuple[list[int], list[float]]

_FEW_POINTS = 25
_LONGEST_LABEL = 40
_LINE_COLOURS = ["#2563eb", "#ea580c", "#16a34a", "#9333ea", "#db2777", "#0891b2", "#65a30d"]
_PART_COLOURS = {
    "data": "#f59e0b",
    "forward": "#93c5fd",
    "backward": "#3b82f6",
    "waiting": "#ef4444",
    "communication": "#a855f7",
    "update": "#22c55e",
    "test": "#0e7490",
    "snapshot": "#92400e",
    "other": "#9ca3af",
}
_STYLE = {
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "fastdp",
    "text.parse_math": False,  # or a name with $ in it would be a formula
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9ca3af",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e5e7eb",
    "legend.frameon": False,
}


@contextlib.contextmanager
def _drawing(svg: io.StringIO, width: float, height: float) -> Iterator[Axes]:
    # The user's matplotlibrc has no say. The browser has the glyphs that matplotlib's font lacks.
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((width, height), layout="constrained")
        yield figure.add_subplot()
        nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(svg, format="svg", metadata=nothing)


def _inline(svg: io.StringIO) -> str:
    text = svg.getvalue()
    return text[text.index("<svg") :]


def _label(name: str) -> str:
    return printable(name if len(name) <= _LONGEST_LABEL else f"...{name[3 - _LONGEST_LABEL :]}")


def lines(curves: dict[str, Curve], from_zero: bool = False) -> str:
    """One curve for each run. An empty one keeps its place, so colours match across charts."""
    with _drawing(svg := io.StringIO(), 4.6, 2.3) as axes:
        drawn = {}
        for index, (name, (steps, values)) in enumerate(curves.items()):
            if steps:
                colour = _LINE_COLOURS[index % len(_LINE_COLOURS)]
                marker = "." if len(steps) <= _FEW_POINTS else ""
                (drawn[name],) = axes.plot(steps, values, color=colour, marker=marker, lw=1.3)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(axis="y")
        if from_zero:
            axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
        if len(curves) > 1:
            # Named afterwards, because a legend drops labels that start with an underscore.
            legend = axes.legend(list(drawn.values()), ["run"] * len(drawn))
            for text, name in zip(legend.get_texts(), drawn, strict=True):
                text.set_text(_label(name))
    return _inline(svg)


def bars(splits: list[tuple[str, dict[str, float]]]) -> str:
    """A stacked bar for each label, from the seconds of each part."""
    with _drawing(svg := io.StringIO(), 9.5, 1.0 + 0.28 * len(splits)) as axes:
        rows, left = range(len(splits)), [0.0] * len(splits)
        for part, colour in _PART_COLOURS.items():
            widths = [1000 * split[part] for _, split in splits]
            axes.barh(rows, widths, 0.7, left, color=colour, label=part)
            left = [start + width for start, width in zip(left, widths, strict=True)]
        axes.set_yticks(rows, [_label(name) for name, _ in splits])
        axes.set_ylim(len(splits) - 0.5, -0.5)
        axes.set_xlabel("ms per step")
        axes.grid(axis="x")
        axes.figure.legend(loc="outside upper center", ncols=len(_PART_COLOURS), handlelength=1)
    return _inline(svg)
