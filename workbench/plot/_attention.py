"""The attention mask, the attention weights, and the temporal shift."""

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from workbench.analysis.attention import make_window_branches
from workbench.core.errors import WorkbenchError, format_items
from workbench.core.provenance import ResultType
from workbench.core.validation import validate_integer
from workbench.plot import theme

BRANCH_COLORS = {"prompts": theme.ORANGE, "window": theme.BLUE}


def format_window(window: float | None) -> str:
    return "no mask" if window is None or window == np.inf else f"window {window:g}"


def _get_mask(weights: xr.DataArray) -> xr.DataArray:
    """Return the mask that the model applied, as (query, key). A subclass may differ from ``window_mask``."""
    return weights["mask"].broadcast_like(weights.isel(part=0, head=0)).transpose("query", "key")


def _create_token_axes(token_mask: xr.DataArray) -> theme.Layout:
    def create_token_axis(title: str, tokens: np.ndarray) -> theme.Layout:
        prompts, frames = tokens[tokens < 0], tokens[tokens >= 0]
        frame_ticks = frames[:: max(round(len(frames) / 30) * 5, 1)]
        frame_ticks = frame_ticks[1:] if 0 < len(prompts) < len(frames) / 6 else frame_ticks  # 0 would overlap "P"
        ticks = {prompts.mean(): "P"} if len(prompts) else {}
        ticks |= {frame: str(frame) for frame in frame_ticks.tolist()}
        return theme.create_axis(title, tickvals=list(ticks), ticktext=list(ticks.values()), tickangle=0)

    return theme.create_image_axes(
        create_token_axis("seen: prompts (P), then frames", token_mask["key"].values),
        create_token_axis("seeing", token_mask["query"].values),
    )


def mask(frames: int | xr.DataArray = 30, *, window: int | None = 16, k: int = 6) -> go.Figure:
    """Draw which keys each query may attend to.

    Parameters
    ----------
    frames
        The result of ``trace.attention``, whose own mask is drawn; or a frame count, for the paper's mask.
    window, k
        The window (None for no mask) and the prompt count, used only with a frame count.

    Returns
    -------
    A heatmap over (query, key), coloured by branch.

    Examples
    --------
    >>> wb.plot.mask(20, window=4, k=2).data[0].z.shape
    (22, 22)
    """
    caption = "who may see whom"
    if isinstance(frames, xr.DataArray):
        weights = theme.get_single_run(frames, ResultType.ATTENTION)
        token_mask, window, k = _get_mask(weights), weights.attrs["window"], weights.attrs["k"]
        caption = theme.format_caption(weights, caption)
    else:
        window = None if window is None else validate_integer("window", window, 1)
        token_mask = make_window_branches(
            validate_integer("frames", frames, 1, 4000), validate_integer("k", k, 0, 1000), window
        )
    heatmap = theme.create_image(
        token_mask.values,
        x=token_mask["key"].values,
        y=token_mask["query"].values,
        zmax=2,
        colorscale=[[0, theme.GRID], [0.5, BRANCH_COLORS["prompts"]], [1, BRANCH_COLORS["window"]]],
        hoverinfo="x+y",
    )
    legend_entries = [
        {"type": "scatter", "x": [None], "y": [None], "mode": "markers", "name": f"{name} branch"}
        | {"marker": {"color": color, "symbol": "square", "size": 10}}
        for name, color in BRANCH_COLORS.items()
    ]
    title = f"Mask: {format_window(window)}, k = {k}"
    return theme.create_figure([heatmap, *legend_entries], title, caption, **_create_token_axes(token_mask))


def select_label(result: xr.DataArray, dim: str, label: int) -> xr.DataArray:
    """Select one integer ``label`` along ``dim``, keeping the dimension."""
    if validate_integer(dim, label, 0) not in (labels := result[dim].values.tolist()):
        raise WorkbenchError(f"{dim}={label} is out of range. Choose from: {format_items(labels, 16)}.")
    return result.sel({dim: [label]})


def attention(weights: xr.DataArray, *, part: int | None = None, head: int | None = None) -> go.Figure:
    """Draw one sequence's attention weights. Each row sums to 1, and masked cells are blank.

    Parameters
    ----------
    weights
        The result of ``trace.attention``.
    part, head
        The part and the head to draw. By default the figure averages over them.

    Returns
    -------
    A heatmap over (query, key).

    Examples
    --------
    >>> trace = wb.trace("starter", wb.data.demo()[:1])
    >>> wb.plot.attention(trace.attention(0, window=8, k=2), part=1).layout.title.text
    'Attention: window 8, k = 2'
    """
    weights = theme.get_single_run(weights, ResultType.ATTENTION)
    descriptions = []
    for dim, label in (("part", part), ("head", head)):
        weights = weights if label is None else select_label(weights, dim, label)
        count = weights.sizes[dim]
        descriptions.append(f"{dim} {weights[dim].item()}" if count == 1 else f"mean of {count} {dim}s")
    token_mask = _get_mask(weights)
    values = np.where(token_mask.values > 0, weights.values.mean((0, 1)), np.nan)
    frame_values = values[weights["query"].values >= 0]
    heatmap = theme.create_heatmap(
        values,
        x=weights["key"].values,
        y=weights["query"].values,
        zmin=0,
        zmax=float(np.nanpercentile(frame_values, 99)) if np.isfinite(frame_values).any() else 1,
        colorbar=theme.create_colorbar("weight"),
        hovertemplate="%{y} sees %{x}: %{z:.3f}<extra></extra>",
    )
    prompt_percent = f"{float(weights['prompt_share'].mean()):.0f}% on prompts"
    return theme.create_figure(
        [heatmap],
        f"Attention: {format_window(weights.attrs['window'])}, k = {weights.attrs['k']}",
        theme.format_caption(weights, weights.attrs["sequence"], ", ".join(descriptions), prompt_percent),
        **_create_token_axes(token_mask),
    )


def prompt_share(weights: theme.Runs) -> go.Figure:
    """Draw the percentage of the frames' attention that goes to prompts, beside that of uniform attention.

    Parameters
    ----------
    weights
        The result of ``trace.attention``, or a dict of them.

    Returns
    -------
    Two lines over the parts for each run.

    Examples
    --------
    >>> trace = wb.trace("starter", wb.data.demo()[:1])
    >>> [line.name for line in wb.plot.prompt_share(trace.attention(0)).data]
    ['mean of heads', 'if even']
    """
    runs, traces = theme.get_runs(weights, ResultType.ATTENTION), []
    for run_index, (name, result) in enumerate(runs.items()):
        # From the weights and the mask, so that both lines cover the same selection of queries.
        parts, is_prompt, is_frame = result["part"], result["key"].values < 0, result["query"].values >= 0
        if not is_frame.any() or not np.allclose(result.values.sum(-1), 1, atol=1e-3):
            raise WorkbenchError("The prompt share needs every key and a frame query, but weights was cut along them.")
        visible = _get_mask(result).values[is_frame] > 0
        percents = 100 * result.values[..., is_prompt][:, :, is_frame].sum(-1).mean((1, 2))
        uniform = np.full(len(parts), 100 * np.mean(visible[:, is_prompt].sum(1) / visible.sum(1).clip(1)))
        traces += [
            theme.create_line(parts, percents, theme.format_legend_name(name, "mean of heads"), run_index),
            theme.create_line(
                parts, uniform, theme.format_legend_name(name, "if even"), run_index, dash=2, markers=False
            ),
        ]
    return theme.create_figure(
        traces,
        "Share of attention on prompts",
        theme.format_caption(runs),
        height=280,
        xaxis=theme.create_axis("part, from head to feet", dtick=1),
        yaxis=theme.create_axis("on prompts", **theme.PERCENT),
    )


def temporal_shift(frames: int = 6) -> go.Figure:
    """Draw the source frame of each quarter of the channels after the temporal shift.

    Parameters
    ----------
    frames
        The frame count, from 2 to 16.

    Returns
    -------
    A heatmap over (quarter, frame).

    Examples
    --------
    >>> wb.plot.temporal_shift(4).data[0].z[0].tolist()
    [3, 0, 1, 2]
    """
    source_frames = np.tile(np.arange(validate_integer("frames", frames, 2, 16)), (4, 1))
    source_frames[0] = np.roll(source_frames[0], 1)
    heatmap = theme.create_heatmap(
        source_frames, y=["first", "second", "third", "fourth"], texttemplate="%{z}", xgap=3, ygap=3, hoverinfo="skip"
    )
    return theme.create_figure(
        [heatmap],
        "The temporal shift",
        "each cell holds the features of the frame written in it",
        height=280,
        xaxis=theme.create_axis("frame", dtick=1, showgrid=False),
        yaxis=theme.create_axis("quarter of the channels", autorange="reversed", showgrid=False),
    )
