"""Attributions over the silhouettes, by frame and by body part."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import xarray as xr

from workbench.core.provenance import ResultType
from workbench.core.validation import validate_choice, validate_integer
from workbench.data.alignment import CUT, SIZE
from workbench.plot import theme

MAX_FRAME_COUNT, FRAME_STRIDE = 8, 3
TARGET_LABELS = {"distance": "distance", "evidence": "match mass"}
COLORSCALE = [[0, theme.VERMILION], [0.5, "rgba(150,150,150,0)"], [1, theme.SKY]]


def _get_match_support(attribution: xr.DataArray) -> np.ndarray:
    """Return the attribution with the sign that is positive for the match: more evidence, or less distance."""
    return attribution.values if attribution.attrs["target"] == "evidence" else -attribution.values


def why(attribution: xr.DataArray, *, start: int = 0) -> go.Figure:
    """Draw an attribution over every third silhouette. Blue pixels support the match, and red ones oppose it.

    Parameters
    ----------
    attribution
        The result of ``wb.explain``.
    start
        The index of the first frame to draw.

    Returns
    -------
    Up to eight frames, side by side.

    Examples
    --------
    >>> walks = wb.data.demo()
    >>> wb.plot.why(wb.explain("gei", walks[0], walks[1]), start=1).layout.xaxis.ticktext[:3]
    ('1', '4', '7')
    """
    attribution = theme.get_single_run(attribution, ResultType.ATTRIBUTION)
    start = validate_integer("start", start, 0, len(attribution) - 1)
    frame_indices = np.arange(start, len(attribution), FRAME_STRIDE)[:MAX_FRAME_COUNT]
    columns = slice(CUT, -CUT) if attribution.sizes["width"] == SIZE else slice(None)
    values = _get_match_support(attribution)
    limit = float(np.percentile(np.abs(values[values != 0]), 97)) if values.any() else 1.0
    silhouettes = attribution["silhouette"].variable.set_dims(dict(attribution.sizes)).values
    background, overlay = (np.hstack(list(clip[frame_indices, :, columns])) for clip in (silhouettes, values))
    traces = [
        theme.create_image(background, zmax=700, name="silhouette"),
        theme.create_image(overlay, colorscale=COLORSCALE, zmin=-limit, zmax=limit, name="for the match"),
    ]
    x_axis = theme.create_axis(
        "frame",
        tickvals=overlay.shape[1] / len(frame_indices) * (np.arange(len(frame_indices)) + 0.5),
        ticktext=theme.escape_labels(attribution["frame"].values[frame_indices]),
    )
    metadata = attribution.attrs
    title = (
        f"Why this match: {TARGET_LABELS[metadata['target']]} {metadata['value']:.3g}, "
        f"against {metadata['baseline_value']:.3g} for blank frames"
    )
    notes = metadata["method"].replace("-", " "), "blue speaks for the match, red against it"
    caption = theme.format_caption(attribution, *notes)
    return theme.create_figure(traces, title, caption, height=100 + 3 * SIZE, **theme.create_image_axes(x_axis))


def why_by(attributions: theme.Runs, *, by: str = "body_part") -> go.Figure:
    """Draw an attribution summed by body part or by frame. Positive values support the match.

    Parameters
    ----------
    attributions
        The result of ``wb.explain``, or a dict of them.
    by
        ``"body_part"`` or ``"frame"``.

    Returns
    -------
    One bar for each run and each body part or frame.

    Examples
    --------
    >>> walks = wb.data.demo()
    >>> wb.plot.why_by(wb.explain("gei", walks[0], walks[1])).data[0].y[:2]
    ('head', 'shoulders')
    """
    validate_choice("by", by, ("body_part", "frame"))
    runs, traces = theme.get_runs(attributions, ResultType.ATTRIBUTION), []
    for name, attribution in runs.items():
        values = _get_match_support(attribution)
        if by == "frame":
            bars: theme.Trace = {"x": attribution["frame"].values, "y": values.sum((1, 2))}
        else:
            totals = pd.Series(values.sum((0, 2))).groupby(np.atleast_1d(attribution["body_part"]), sort=False).sum()
            bars = {"y": totals.index.tolist(), "x": totals.to_numpy(), "orientation": "h"}
        traces.append({"type": "bar", "name": theme.escape_text(name), **bars})
    value_axis = theme.create_axis("for the match", zeroline=True, zerolinecolor=theme.GREY)
    return theme.create_figure(
        traces,
        f"Attribution by {by.replace('_', ' ')}",
        theme.format_caption(runs),
        height=280,
        xaxis=theme.create_axis("frame") if by == "frame" else value_axis,
        yaxis=value_axis if by == "frame" else {"autorange": "reversed"},
    )
