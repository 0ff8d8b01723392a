"""What all figures share: the palette, result validation, captions and layout.

The palette is Okabe and Ito's colour-blind-safe one, adjusted to be legible on white and on black.
"""

import textwrap
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go
import xarray as xr
from numpy.typing import ArrayLike

from workbench.core.errors import WorkbenchError, format_items
from workbench.core.provenance import ResultType, get_result_type, list_caveats

BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY, GREY = PALETTE = (
    "#1B7FC4", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#8C8C8C",
)  # fmt: skip
SYMBOLS = ("circle", "square", "diamond", "triangle-up", "cross", "triangle-down", "x", "star", "pentagon")
DASHES = ("solid", "dash", "dot", "dashdot")
GRID = "rgba(140,140,140,0.22)"
SEQUENTIAL = "Viridis"
GREYS = [[0, "#000000"], [1, "#FFFFFF"]]
CONFIG = {
    "showSendToCloud": False,
    "displaylogo": False,
    "modeBarButtonsToRemove": ["sendChartToCloud", "sendDataToCloud"],
}
PERCENT = {"range": [0, 102], "ticksuffix": "%"}
HIDDEN_AXIS = {"visible": False, "constrain": "domain"}
_TITLE = {"standoff": 6, "font": {"size": 12}}
_AXIS = {"gridcolor": GRID, "zeroline": False, "automargin": True, "ticklabelstandoff": 3, "title": _TITLE}
TEMPLATE = go.layout.Template(layout={"xaxis": _AXIS, "yaxis": _AXIS | {"tickangle": 0}, "colorway": PALETTE})
SEPARATOR = " · "
SUBTITLE_LINE_LENGTH = 115  # characters that fit plotly's default width; explorers and plot.save rewrap to theirs
SUBTITLE_LINE_HEIGHT = 15

Trace = dict[str, Any]
Layout = dict[str, Any]
Result = xr.Dataset | xr.DataArray
Runs = Result | Mapping[str, Result]


class ResultSchema(NamedTuple):
    """The call that returns a type of result, the dimensions that its figures use, and the variables they need."""

    producer: str
    dims: tuple[str, ...]
    variables: tuple[str, ...] = ()  # empty for a DataArray


SCHEMAS = {
    ResultType.ABLATION: ResultSchema("wb.ablate", ("variant", "seed"), ("mean_rank1",)),
    ResultType.ANSWERS: ResultSchema("gallery.identify()", ("sequence",), ("accepted", "outcome", "score", "match")),
    ResultType.ATTENTION: ResultSchema("trace.attention()", ("part", "head", "query", "key")),
    ResultType.ATTRIBUTION: ResultSchema("wb.explain", ("frame", "height", "width")),
    ResultType.BENCHMARK: ResultSchema(
        "wb.openset.benchmark",
        ("method", "rate", "draw", "fpir", "coverage", "confidence"),
        ("accuracy", "stranger_share", "collapsed"),
    ),
    ResultType.HISTORY: ResultSchema("run.history", ("step",), ("loss",)),
    ResultType.LENGTHS: ResultSchema("trace.by_length()", ("mask", "frames"), ("headline", "mean_rank1")),
    ResultType.PROJECTION: ResultSchema("wb.project", ("sequence", "axis")),
    ResultType.PROMPT_INFORMATION: ResultSchema("trace.prompt_information()", ("source", "part")),
    ResultType.PROMPTS: ResultSchema("trace.prompts()", ("sequence", "part", "prompt"), ("used",)),
    ResultType.SCORES: ResultSchema(
        "wb.evaluate", ("condition", "probe_view", "gallery_view", "rank"), ("rank1", "cmc")
    ),
    ResultType.SWEEP: ResultSchema("trace.sweep()", ("window", "k"), ("headline", "mean_rank1", "difference_interval")),
}
# One cell of these results is a set of scores.
SCORE_GRIDS = (ResultType.SWEEP, ResultType.LENGTHS)
UNLABELLED_DIMS = ("draw", "seed", "frame", "height", "width", "axis")  # these may lack a coordinate


def _restore_dimensions(result: Any, schema: ResultSchema) -> Any:
    """Undo ``.sel`` with a scalar, so that a figure draws a selection as it draws the whole result."""
    for dim in schema.dims:
        if dim in result.dims:
            continue
        if dim not in result.coords and dim not in UNLABELLED_DIMS:
            raise WorkbenchError(
                f"This result of {schema.producer} has no {dim!r} coordinate, which the figure needs for its labels. "
                f"Select with .sel({{{dim!r}: ...}}), without drop=True, and do not reduce over it."
            )
        result = result.expand_dims(dim)
        if dim == "sequence":
            labels = {name: (dim, label.values[None]) for name, label in result.coords.items() if not label.ndim}
            result = result.assign_coords({name: label for name, label in labels.items() if name not in schema.dims})
    if empty_dims := [dim for dim in schema.dims if not result.sizes[dim] and dim != "step"]:
        raise WorkbenchError(f"This result of {schema.producer} is empty along {empty_dims[0]!r}. Check its selection.")
    return result.transpose(*schema.dims, ...)


def _validate_result(result: Any, result_type: ResultType) -> Any:
    schema, actual_type = SCHEMAS[result_type], get_result_type(result)
    is_score_grid = result_type is ResultType.SCORES and actual_type in SCORE_GRIDS
    is_expected_type = actual_type is result_type or (is_score_grid and result["headline"].size == 1)
    if not is_expected_type or isinstance(result, xr.Dataset) != bool(schema.variables):
        actual = f"a {type(result).__name__}" + (f" of {actual_type}" if actual_type else "")
        raise WorkbenchError(f"This figure needs the result of {schema.producer}, or a dict of them, not {actual}.")
    if missing := [name for name in schema.variables if name not in result]:
        raise WorkbenchError(f"This result of {schema.producer} lacks the variables {format_items(missing)}.")
    return _restore_dimensions(result.squeeze(result["headline"].dims) if is_score_grid else result, schema)


def get_runs(results: Runs, result_type: ResultType) -> dict[str, Any]:
    """Return validated results by name, each with the dimensions of its schema. A single result is named ""."""
    is_dict = isinstance(results, Mapping) and not isinstance(results, xr.Dataset) and len(results) > 0
    runs: Mapping[Any, Any] = results if is_dict else {"": results}  # type: ignore[assignment]
    return {str(name): _validate_result(result, result_type) for name, result in runs.items()}


def get_single_run(results: Runs, result_type: ResultType) -> Any:
    first, *others = get_runs(results, result_type).values()
    if others:
        raise WorkbenchError(f"This figure shows one run, but the dict has {1 + len(others)}. Draw each in turn.")
    return first


def escape_text(label: object) -> str:
    """Escape a user's label for plotly's markup and for MathJax."""
    return escape(str(label), quote=False).replace("$", "&#36;")


def escape_labels(labels: ArrayLike) -> list[str]:
    return [escape_text(label) for label in np.asarray(labels).tolist()]


def format_legend_name(*parts: object) -> str:
    return escape_text(", ".join(filter(None, map(str, parts))))


def format_caption(results: Runs, *notes: str) -> str:
    """Join ``notes`` and the caveats of ``results``. A caveat that only some runs have is prefixed with their names."""
    runs = {"": results} if isinstance(results, Result) else results
    run_names: dict[str, list[str]] = {}
    for name, result in runs.items():
        for caveat in list_caveats(result):
            run_names.setdefault(caveat, []).append(name)
    caveats = [
        caveat if len(names) == len(runs) else f"{', '.join(names)}: {caveat}" for caveat, names in run_names.items()
    ]
    return SEPARATOR.join(escape_text(note) for note in (*notes, *caveats) if note)


def wrap_text(text: str, line_length: int) -> list[str]:
    """Wrap a title or caption, between its notes where they fit on a line. Existing line breaks are discarded."""
    lines: list[str] = []
    for note in filter(None, text.replace("<br>", " ").replace(SEPARATOR, " ·\n").split("\n")):
        if lines and len(lines[-1]) + len(note) < line_length:
            lines[-1] += f" {note}"
        else:
            lines += textwrap.wrap(note, line_length, break_long_words=False, break_on_hyphens=False)
    return lines


def create_line(
    x: ArrayLike, y: ArrayLike, name: str, style: int, *, dash: int = 0, markers: bool = True, **properties: Any
) -> Trace:
    """Create a line trace. ``style`` selects both colour and symbol, so that either identifies the line."""
    color = PALETTE[style % len(PALETTE)]
    return {
        "type": "scatter",
        "x": np.asarray(x),
        "y": np.asarray(y),
        "name": name,
        "mode": "lines+markers" if markers or np.size(x) == 1 else "lines",
        "line": {"color": color, "width": 2, "dash": DASHES[(dash + style // len(PALETTE)) % len(DASHES)]},
        "marker": {"color": color, "symbol": SYMBOLS[style % len(SYMBOLS)], "size": 6},
    } | properties


def create_heatmap(values: ArrayLike, **properties: Any) -> Trace:
    defaults = {"colorscale": SEQUENTIAL, "showscale": "colorbar" in properties, "hoverongaps": False}
    return {"type": "heatmap", "z": np.asarray(values)} | defaults | properties


def create_image(pixels: ArrayLike, **properties: Any) -> Trace:
    return create_heatmap(pixels, colorscale=GREYS, zmin=0, zmax=255, hoverinfo="skip") | properties


def create_colorbar(title: str) -> Layout:
    title_style = {"text": title, "side": "right", "font": {"size": 11}}
    return {"title": title_style, "thickness": 10, "outlinewidth": 0, "xpad": 6}


def create_axis(title: str, **properties: Any) -> Layout:
    return {"title": {"text": title}} | properties


def create_image_axes(x: Layout = HIDDEN_AXIS, y: Layout = HIDDEN_AXIS) -> Layout:
    """Create axes with square pixels and row 0 at the top."""
    common = {"constrain": "domain", "showgrid": False}
    return {"xaxis": x | common, "yaxis": y | common | {"autorange": "reversed", "scaleanchor": "x"}}


def create_vertical_line(x: float) -> Layout:
    line_style = {"color": GREY, "width": 1.5, "dash": "dot"}
    return {"type": "line", "x0": x, "x1": x, "y0": 0, "y1": 1, "yref": "paper", "line": line_style}


def create_figure(
    traces: Sequence[Trace], title: str, subtitle: str = "", *, height: int = 340, **layout: Any
) -> go.Figure:
    """Create a figure. ``height`` includes one line of ``subtitle``, and grows with each further line."""
    lines = wrap_text(subtitle, SUBTITLE_LINE_LENGTH)
    extra_height = SUBTITLE_LINE_HEIGHT * len(lines[1:])
    height += extra_height
    position = {"x": 0, "xref": "container", "y": 1 - 20 / height, "yanchor": "bottom", "pad": {"l": 8}}
    subtitle_style = {"text": "<br>".join(lines), "font": {"size": 11, "color": GREY}}
    defaults = {
        "template": TEMPLATE,
        "title": {"text": title, "font": {"size": 14}, "subtitle": subtitle_style} | position,
        "font": {"family": "Arial, Liberation Sans, Helvetica, sans-serif", "size": 12, "color": "#222222"},
        "paper_bgcolor": "white",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "height": height,
        "margin": {"l": 10, "r": 12, "t": 56 + extra_height if lines else 36, "b": 10},
        "legend": {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom", "x": 0, "xref": "container"},
        "modebar": {"remove": ["sendChartToCloud"]},  # that button uploads the figure, and gait data is biometric
        "hoverlabel": {"namelength": -1},
    }
    return go.Figure(list(traces), defaults | layout)
