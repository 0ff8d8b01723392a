"""Rank-1 against window, k and clip length."""

from collections.abc import Iterable

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from workbench.analysis.sweeps import get_window_label
from workbench.core.errors import WorkbenchError
from workbench.core.provenance import ResultType
from workbench.plot import theme
from workbench.plot._attention import format_window

MIN_COLOR_RANGE = 5  # points of rank-1, so that the colours do not exaggerate noise
MAX_SETTING_RANK = 5


def _format_window_ticks(windows: Iterable[float]) -> list[str]:
    return ["none" if window == np.inf else f"{window:g}" for window in windows]


def _get_rank1(scores: xr.Dataset) -> xr.DataArray:
    """Average the conditions that ``scores`` still has. ``headline`` ignores a selection of them."""
    rank1 = scores["mean_rank1"]
    return rank1.mean("condition") if "condition" in rank1.dims else rank1


def _get_difference_interval(scores: xr.Dataset) -> xr.DataArray:
    """Return (bound, ...), with NaN where ``.sel`` removed a bound, or a condition that the interval covers."""
    interval = scores["difference_interval"].where(abs(_get_rank1(scores) - scores["headline"]) < 1e-4)
    interval = interval if "bound" in interval.dims else interval.expand_dims("bound")
    return interval.reindex(bound=["low", "high"]).transpose("bound", ...)


def _draw_sweep_lines(runs: dict[str, xr.Dataset]) -> go.Figure:
    traces = [
        theme.create_line(
            _format_window_ticks(result["window"].values),
            rank1,
            theme.format_legend_name(name, f"k = {k}"),
            run_index,
            dash=dash,
        )
        for run_index, (name, result) in enumerate(runs.items())
        for dash, (k, rank1) in enumerate(zip(result["k"].values, _get_rank1(result).values.T, strict=True))
    ]
    return theme.create_figure(
        traces,
        "Rank-1 by window and k",
        theme.format_caption(runs),
        xaxis=theme.create_axis("window", type="category"),
        yaxis=theme.create_axis("rank-1", ticksuffix="%"),
    )


def tuning(grid: theme.Runs, *, window: float | None = 0, k: int | None = None) -> go.Figure:
    """Draw rank-1 over window and k. The trained setting is boxed, and * marks a paired interval that excludes 0.

    Parameters
    ----------
    grid
        The result of ``trace.sweep``, or a dict of them.
    window, k
        A setting to mark with a dotted box.

    Returns
    -------
    A heatmap over (k, window), or for a dict one line for each run and k.

    Examples
    --------
    >>> trace = wb.trace("starter", wb.data.demo().sel(subject=["001", "002"], view="090"))
    >>> sweep = trace.sweep(window=[4, None], k=[0, 2])
    >>> wb.plot.tuning(sweep.sel(k=2)).data[0].x
    ('4', 'none')
    """
    runs = theme.get_runs(grid, ResultType.SWEEP)
    if len(runs) > 1:
        return _draw_sweep_lines(runs)
    (result,) = runs.values()
    windows, ks, rank1 = result["window"].values.tolist(), result["k"].values.tolist(), _get_rank1(result).values.T
    low, high = _get_difference_interval(result).transpose("bound", "k", "window").values
    heatmap = theme.create_heatmap(
        rank1,
        x=_format_window_ticks(windows),
        y=theme.escape_labels(ks),
        text=np.strings.add(np.strings.mod("%.1f", rank1), np.where((low > 0) | (high < 0), "*", "")),
        texttemplate="%{text}",
        xgap=2,
        ygap=2,
        zmin=min(rank1.min(), rank1.max() - MIN_COLOR_RANGE),
        zmax=rank1.max(),
        hovertemplate="window %{x}, k %{y}: %{z:.1f}%<extra></extra>",
    )
    boxes = []
    for box_window, box_k, line_style in (
        (result.attrs["trained_window"], result.attrs["trained_k"], {"color": theme.VERMILION, "width": 3}),
        (window, k, {"color": theme.PURPLE, "width": 3, "dash": "dot"}),
    ):
        if get_window_label(box_window) in windows and box_k in ks:
            x, y = windows.index(get_window_label(box_window)), ks.index(box_k)
            bounds = {"x0": x - 0.5, "x1": x + 0.5, "y0": y - 0.5, "y1": y + 0.5}
            boxes.append({"type": "rect", **bounds, "line": line_style})
    return theme.create_figure(
        [heatmap],
        "Rank-1 (%) by window and k",
        theme.format_caption(result, "boxed: trained", "*: differs from it"),
        shapes=boxes,
        xaxis=theme.create_axis("window", type="category", showgrid=False),
        yaxis=theme.create_axis("k", type="category", showgrid=False),
    )


def setting(scores: xr.Dataset, reference: xr.Dataset) -> go.Figure:
    """Draw one setting's CMC curve beside the trained setting's, with their paired difference in the title.

    Parameters
    ----------
    scores
        One cell of ``trace.sweep``, or the ``scores`` of the tuning explorer.
    reference
        The result of ``wb.evaluate`` at the trained setting.

    Returns
    -------
    Two lines over ranks 1 to 5, averaged over the conditions.

    Examples
    --------
    >>> trace = wb.trace("starter", wb.data.demo().sel(subject=["001", "002"], view="090"))
    >>> cell = trace.sweep(window=[4], k=[2]).sel(window=4, k=2)
    >>> wb.plot.setting(cell, wb.evaluate(trace.embed())).data[1].name
    'now: window 4, k = 2'
    """
    if not isinstance(scores, xr.Dataset) or "difference" not in scores or scores["difference"].size != 1:
        raise WorkbenchError("scores must be one cell of trace.sweep(), such as sweep.sel(window=8, k=6).")
    traces = []
    for result, name, style, dash in ((reference, "trained", 6, 1), (scores, "now", 0, 0)):
        curves = theme.get_single_run(result, ResultType.SCORES)["cmc"].transpose(..., "rank")[..., :MAX_SETTING_RANK]
        # A cell of a sweep has its setting in coordinates, and other scores have it in attributes.
        window, k = (result[key].item() if key in result.coords else result.attrs[key] for key in ("window", "k"))
        curve = curves.values.reshape(-1, curves.sizes["rank"]).mean(0)
        label = f"{name}: {format_window(window)}, k = {k}"
        traces.append(theme.create_line(curves["rank"], curve, label, style, dash=dash))
    low, high = _get_difference_interval(scores).values.ravel()
    difference = f"{scores['difference'].item():+.1f} against trained ({low:+.1f} to {high:+.1f})"
    y_range = [min(trace["y"].min() for trace in traces) - 5, 101]
    return theme.create_figure(
        traces,
        f"Rank-1 {scores['headline'].item():.1f}%: {difference}",
        theme.format_caption(scores, "paired 95% interval"),
        xaxis=theme.create_axis("rank among gallery entries", dtick=1),
        yaxis=theme.create_axis("found within rank", ticksuffix="%", range=y_range),
    )


def lengths(scores: theme.Runs) -> go.Figure:
    """Draw rank-1 against the length that clips are truncated to, with and without the attention mask.

    Shorter clips stay whole, so each tick also gives the number of walks that reach its length.

    Parameters
    ----------
    scores
        The result of ``trace.by_length``, or a dict of them.

    Returns
    -------
    One line for each run and mask.

    Examples
    --------
    >>> trace = wb.trace("starter", wb.data.demo().sel(subject=["001", "002"], view="090"))
    >>> wb.plot.lengths(trace.by_length(frames=[4, 8])).layout.xaxis.ticktext
    ('4<br>(8)', '8<br>(8)')
    """
    runs = theme.get_runs(scores, ResultType.LENGTHS)
    traces = [
        theme.create_line(result["frames"], rank1, theme.format_legend_name(name, mask), style, dash=run_index)
        for run_index, (name, result) in enumerate(runs.items())
        for style, (mask, rank1) in enumerate(zip(result["mask"].values, _get_rank1(result).values, strict=True))
    ]
    walk_counts: dict[int, list[str]] = {}
    for result in runs.values():
        for index, length in enumerate(result["frames"].values.tolist()):
            counts = walk_counts.setdefault(length, [])
            if "walk_count" in result.coords:  # format 1 results lack it
                counts.append(f"{np.atleast_1d(result['walk_count'])[index]:,}")
    tick_labels = [
        f"{length}<br>({' / '.join(dict.fromkeys(counts))})" if counts else str(length)
        for length, counts in walk_counts.items()
    ]
    axis_title = "frames kept, at most" + (" (walks that long)" if any(walk_counts.values()) else "")
    return theme.create_figure(
        traces,
        "Rank-1 by length of walk",
        theme.format_caption(runs),
        showlegend=True,
        xaxis=theme.create_axis(axis_title, type="log", tickvals=list(walk_counts), ticktext=tick_labels),
        yaxis=theme.create_axis("rank-1", ticksuffix="%"),
    )
