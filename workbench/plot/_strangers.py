"""The curves of the open-set benchmark."""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from workbench.core.errors import WorkbenchError, format_items
from workbench.core.provenance import ResultType
from workbench.core.validation import validate_choice
from workbench.openset.fitting import METRIC_SUFFIX
from workbench.plot import theme

# A method has the same colour in every figure.
STYLES = {"evidential": 0, "residual": 1, "threshold": 2, "classifier": 3, "anomaly": 4, "verification": 5, "none": 6}
FPIR_TICKS = (0.1, 1, 10, 100)
MEASURES = {
    "accuracy": "open-set accuracy",
    "false_accepts": "strangers accepted",
    "true_accepts": "enrolled probes rightly accepted",
    "fnir": "FNIR",
    "auroc": "AUROC",
    "calibration_error": "calibration error",
}
Tables = dict[str, xr.Dataset]


def _create_method_lines(runs: Tables, get_curve: Callable[[xr.Dataset], theme.Trace]) -> list[theme.Trace]:
    """Create one line for each run and method. ``get_curve`` maps one method's table to the line's x and y."""
    traces = []
    for run_index, (name, table) in enumerate(runs.items()):
        unused_styles = count(len(STYLES))
        for index, method in enumerate(table["method"].values.tolist()):
            method_table, base_method = table.isel(method=index), method.removesuffix(METRIC_SUFFIX)
            label = f"{method} (collapsed)" if method_table["collapsed"].values.any() else method
            line = theme.create_line(
                name=theme.format_legend_name(name, label),
                style=STYLES[base_method] if base_method in STYLES else next(unused_styles),
                dash=run_index if base_method == method else run_index + 2,
                **get_curve(method_table),
            )
            traces.append(line)
    return traces


def _get_rate_index(table: xr.Dataset, rate: float) -> int:
    rates = table["rate"].values
    if not (is_selected := np.isclose(rates, rate)).any():
        raise WorkbenchError(f"rate={rate} is not in the benchmark. Choose from: {format_items(rates)}.")
    return int(is_selected.argmax())


def _get_values(table: xr.Dataset, variable: str, *dims: str) -> np.ndarray:
    """Return ``variable`` over ``dims``. Its other dimensions have size 1: get_runs restored them after a ``.sel``."""
    array = table.variables[variable]
    return array.isel({dim: 0 for dim in array.dims if dim not in dims}).transpose(*dims).values


def _get_stranger_percent(table: xr.Dataset, rate: float) -> float:
    return float(_get_values(table, "stranger_share", "rate", "draw")[_get_rate_index(table, rate)].mean())


def _draw_at_rate(
    tables: theme.Runs, rate: float | None, dim: str, x: str, y: str, title: str, **layout: Any
) -> go.Figure:
    """Draw variable ``y`` against ``x`` along ``dim``, for each method at one stranger rate."""
    runs = theme.get_runs(tables, ResultType.BENCHMARK)
    first = next(iter(runs.values()))
    selected_rate = float(first["rate"][first.sizes["rate"] // 2]) if rate is None else rate

    def get_curve(table: xr.Dataset) -> theme.Trace:
        table = table.isel(rate=_get_rate_index(table, selected_rate))
        style = {"markers": dim == "confidence", "connectgaps": dim == "confidence"}
        return {"x": _get_values(table, x, dim), "y": _get_values(table, y, dim)} | style

    traces = _create_method_lines(runs, get_curve)
    notes = [f"{_get_stranger_percent(first, selected_rate):.0f}% strangers"]
    if not any(np.isfinite(trace["y"]).any() for trace in traces):
        notes.append("undefined without both strangers and enrolled probes")
    elif len({trace["y"].tobytes() for trace in traces}) < len(traces):
        notes.append("some curves coincide")
    return theme.create_figure(traces, title, theme.format_caption(runs, *notes), height=380, showlegend=True, **layout)


def _create_fpir_layout(y_title: str, fpir: float | None) -> theme.Layout:
    x_title = "strangers accepted, at most (FPIR)"
    return {
        "xaxis": theme.create_axis(x_title, type="log", tickvals=FPIR_TICKS, ticksuffix="%", range=[-1.12, 2.1]),
        "yaxis": theme.create_axis(y_title, **theme.PERCENT),
        "shapes": [] if fpir is None else [theme.create_vertical_line(100 * fpir)],
    }


def strangers(tables: theme.Runs, *, measure: str = "accuracy", rate: float | None = None) -> go.Figure:
    """Draw each method's score against the realised stranger rate, with its standard deviation over the draws.

    Parameters
    ----------
    tables
        The result of ``wb.openset.benchmark``, or a dict of them.
    measure
        ``"accuracy"``, ``"false_accepts"``, ``"true_accepts"``, ``"fnir"``, ``"auroc"`` or ``"calibration_error"``.
    rate
        A stranger rate of the benchmark to mark.

    Returns
    -------
    One line for each run and method.

    Examples
    --------
    >>> fit_on, test_on = (wb.embed("gei", walks) for walks in wb.data.demo().sel(view="090").split())
    >>> table = wb.openset.benchmark(fit_on, test_on, methods=["none", "verification"])
    >>> [line.name for line in wb.plot.strangers(table).data]
    ['none', 'verification']
    """
    validate_choice("measure", measure, MEASURES)
    runs = theme.get_runs(tables, ResultType.BENCHMARK)
    first = next(iter(runs.values()))

    def get_curve(table: xr.Dataset) -> theme.Trace:
        x, y = (_get_values(table, variable, "rate", "draw") for variable in ("stranger_share", measure))
        error_bars = {"array": y.std(-1, ddof=int(y.shape[-1] > 1)), "thickness": 1, "width": 2}
        return {"x": x.mean(-1), "y": y.mean(-1), "error_y": error_bars}

    label = f"FNIR at {first.attrs['fnir_at_fpir']:g}% FPIR" if measure == "fnir" else MEASURES[measure]
    return theme.create_figure(
        _create_method_lines(runs, get_curve),
        f"{label[0].upper()}{label[1:]} against stranger rate",
        theme.format_caption(runs, "bars: deviation over draws"),
        height=380,
        shapes=[] if rate is None else [theme.create_vertical_line(_get_stranger_percent(first, rate))],
        showlegend=True,
        xaxis=theme.create_axis("strangers among the probes", ticksuffix="%"),
        yaxis=theme.create_axis(label, ticksuffix="%"),
    )


def det(tables: theme.Runs, *, rate: float | None = None, fpir: float | None = None) -> go.Figure:
    """Draw the detection error trade-off: FNIR against FPIR. Lower is better.

    Parameters
    ----------
    tables
        The result of ``wb.openset.benchmark``, or a dict of them.
    rate
        The stranger rate to draw. The default is the benchmark's middle one.
    fpir
        An FPIR to mark, from 0 to 1.

    Returns
    -------
    One line for each run and method.

    Examples
    --------
    >>> fit_on, test_on = (wb.embed("gei", walks) for walks in wb.data.demo().sel(view="090").split())
    >>> table = wb.openset.benchmark(fit_on, test_on, methods=["none", "verification"])
    >>> [line.name for line in wb.plot.det(table.sel({"method": "verification"}), fpir=0.05).data]
    ['verification']
    """
    layout = _create_fpir_layout("enrolled probes missed (FNIR)", fpir)
    return _draw_at_rate(tables, rate, "fpir", "fpir", "det", "Detection error trade-off", **layout)


def operating_point(tables: theme.Runs, *, rate: float | None = None, fpir: float | None = None) -> go.Figure:
    """Draw open-set accuracy against FPIR. The thresholds come from the test scores, so do not deploy them.

    Parameters
    ----------
    tables
        The result of ``wb.openset.benchmark``, or a dict of them.
    rate
        The stranger rate to draw. The default is the benchmark's middle one.
    fpir
        An FPIR to mark, from 0 to 1.

    Returns
    -------
    One line for each run and method.

    Examples
    --------
    >>> fit_on, test_on = (wb.embed("gei", walks) for walks in wb.data.demo().sel(view="090").split())
    >>> table = wb.openset.benchmark(fit_on, test_on, methods=["verification"], rates=[0.3])
    >>> wb.plot.operating_point(table).layout.title.subtitle.text
    '30% strangers · ...'
    """
    layout = _create_fpir_layout("open-set accuracy", fpir)
    title = "Accuracy as the operating point moves"
    return _draw_at_rate(tables, rate, "fpir", "fpir", "accuracy_at_fpir", title, **layout)


def reliability(tables: theme.Runs, *, rate: float | None = None) -> go.Figure:
    """Draw the observed frequency of a correct match against its predicted probability. The diagonal is ideal.

    Parameters
    ----------
    tables
        The result of ``wb.openset.benchmark``, or a dict of them.
    rate
        The stranger rate to draw. The default is the benchmark's middle one.

    Returns
    -------
    One line for each run and method.

    Examples
    --------
    >>> fit_on, test_on = (wb.embed("gei", walks) for walks in wb.data.demo().sel(view="090").split())
    >>> table = wb.openset.benchmark(fit_on, test_on, methods=["verification"], rates=[0.3])
    >>> len(wb.plot.reliability(table).data[0].x)
    10
    """
    line_style = {"color": theme.GREY, "width": 1, "dash": "dot"}
    axis_style = theme.PERCENT | {"range": [-3, 103]}
    layout: theme.Layout = {
        "shapes": [{"type": "line", "x0": 0, "y0": 0, "x1": 100, "y1": 100, "line": line_style}],
        "xaxis": theme.create_axis("stated chance of being right", **axis_style),
        "yaxis": theme.create_axis("were right", **axis_style),
    }
    return _draw_at_rate(tables, rate, "confidence", "stated_chance", "observed_chance", "Reliability", **layout)


def risk_coverage(tables: theme.Runs, *, rate: float | None = None) -> go.Figure:
    """Draw the error rate among answered probes, as more of them are answered in order of decreasing score.

    Parameters
    ----------
    tables
        The result of ``wb.openset.benchmark``, or a dict of them.
    rate
        The stranger rate to draw. The default is the benchmark's middle one.

    Returns
    -------
    One line for each run and method.

    Examples
    --------
    >>> fit_on, test_on = (wb.embed("gei", walks) for walks in wb.data.demo().sel(view="090").split())
    >>> table = wb.openset.benchmark(fit_on, test_on, methods=["verification"], rates=[0.3])
    >>> int(wb.plot.risk_coverage(table).data[0].x[-1])
    100
    """
    layout: theme.Layout = {
        "xaxis": theme.create_axis("probes answered", **theme.PERCENT),
        "yaxis": theme.create_axis("wrong names", ticksuffix="%", rangemode="tozero"),
    }
    return _draw_at_rate(tables, rate, "coverage", "coverage", "risk", "Risk against coverage", **layout)
