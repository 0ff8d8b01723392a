"""Prompt selection: the VPNet paper's Figure 4, and its mutual information with a label."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import xarray as xr
from natsort import natsorted

from workbench.core.provenance import ResultType
from workbench.core.validation import validate_choice
from workbench.plot import theme
from workbench.plot._attention import select_label

SOURCE_STYLES = {"this model": 0, "untrained network": 3, "shuffled labels": 6}
BAR_HEIGHT_PER_PERCENT = 0.009  # a full bar fills 90% of its row


def _compute_usage(used: xr.DataArray, by: str, part: int) -> pd.DataFrame:
    """Return the percentage of sequences that select each prompt (columns), for each value of ``by`` (rows)."""
    if by == "part":
        return pd.DataFrame(100 * used.values.mean(0), used["part"].values, used["prompt"].values)
    validate_choice("label", by, [str(name) for name, label in used.coords.items() if label.dims == ("sequence",)])
    table = pd.DataFrame(select_label(used, "part", part).values[:, 0], columns=used["prompt"].values)
    usage = 100 * table.groupby(used[by].values).mean()
    return usage.loc[natsorted(usage.index)]


def prompts(
    choices: theme.Runs, *, by: str = "view", part: int | None = None, selected: int | None = None
) -> go.Figure:
    """Draw a histogram of the selected prompts for each value of a label. × marks a prompt that is never selected.

    Parameters
    ----------
    choices
        The result of ``trace.prompts``, or a dict of them.
    by
        A coordinate over ``sequence``, or ``"part"``.
    part
        The part whose prompt pool is drawn. The default is the middle one.
    selected
        The index of a prompt to highlight.

    Returns
    -------
    One row of bars for each value of ``by``.

    Examples
    --------
    >>> trace = wb.trace("starter", wb.data.demo()[:3])
    >>> wb.plot.prompts(trace.prompts(k=2), part=1).layout.title.text
    'Prompts chosen by view: k = 2, part 1'
    """
    runs, traces = theme.get_runs(choices, ResultType.PROMPTS), []
    first = next(iter(runs.values()))
    part = int(first["part"][first.sizes["part"] // 2]) if part is None else part
    usages = {name: _compute_usage(result["used"], by, part) for name, result in runs.items()}
    total_usage = pd.concat(usages.values()).groupby(level=0, sort=False).sum()
    labels, prompt_indices = total_usage.index[::-1], total_usage.columns.to_numpy()  # row 0 is at the bottom
    for run_index, (name, usage) in enumerate(usages.items()):
        rows, columns = np.nonzero(usage.to_numpy())
        percents, x = usage.to_numpy()[rows, columns], usage.columns.to_numpy()[columns]
        bars = {
            "type": "bar",
            "x": x,
            "y": percents * BAR_HEIGHT_PER_PERCENT,
            "base": labels.get_indexer(usage.index[rows]),
            "name": theme.escape_text(name or "chosen"),
            "marker": {"color": theme.PALETTE[run_index % len(theme.PALETTE)], "line": {"width": 0}},
            "customdata": np.stack([x, percents], 1),
            "meta": ["prompt", "percent of walks"],
            "text": theme.escape_labels(usage.index[rows]),
            "textposition": "none",
            "hovertemplate": "%{text}: prompt %{x}, %{customdata[1]:.0f}% of walks<extra></extra>",
        }
        traces.append(bars)
    is_unused = total_usage.to_numpy()[::-1] == 0
    unused_rows, unused_columns = np.nonzero(is_unused if by == "part" else is_unused.all(0, keepdims=True))
    unused_markers = {
        "type": "scatter",
        "mode": "markers",
        "x": prompt_indices[unused_columns],
        "y": unused_rows + 0.25,
        "marker": {"symbol": "x-thin", "size": 6, "line": {"color": theme.VERMILION, "width": 1.5}},
        "name": "never chosen",
    }
    highlight = {"type": "rect", "y0": 0, "y1": 1, "yref": "paper", "layer": "below", "line": {"width": 0}}
    highlight |= {"fillcolor": theme.ORANGE, "opacity": 0.45}
    title = f"Prompts chosen by {theme.escape_text(by)}: k = {first.attrs['k']}"
    unused_note = f"{np.mean(~first['used'].values.any(0)):.0%} of all prompts unused"
    return theme.create_figure(
        [*traces, unused_markers],
        title if by == "part" else f"{title}, part {part}",
        theme.format_caption(runs, unused_note, "a full bar is every walk"),
        height=int(np.clip(130 + 26 * len(labels), 300, 700)),
        xaxis=theme.create_axis(
            "prompt", range=[prompt_indices.min() - 0.6, prompt_indices.max() + 0.6], showgrid=False, tickangle=0
        ),
        yaxis=theme.create_axis(
            theme.escape_text(by),
            tickvals=np.arange(len(labels)),
            ticktext=theme.escape_labels(labels),
            range=[-0.1, len(labels)],
        ),
        shapes=[] if selected is None else [highlight | {"x0": selected - 0.5, "x1": selected + 0.5}],
        showlegend=len(runs) > 1,
        hovermode="closest",
    )


def prompt_information(information: theme.Runs) -> go.Figure:
    """Draw the mutual information between the selected prompts and a label, beside its controls.

    Only the excess over the untrained network has been learnt. Shuffled labels show the chance level.

    Parameters
    ----------
    information
        The result of ``trace.prompt_information``, or a dict of them.

    Returns
    -------
    One line over the parts for each run and source, in bits.

    Examples
    --------
    >>> trace = wb.trace("starter", wb.data.demo()[:3])
    >>> wb.plot.prompt_information(trace.prompt_information(by="view")).layout.title.text
    'What prompt choice tells about view'
    """
    runs = theme.get_runs(information, ResultType.PROMPT_INFORMATION)
    traces = [
        theme.create_line(
            result["part"], bits, theme.format_legend_name(name, source), SOURCE_STYLES.get(source, 4), dash=run_index
        )
        for run_index, (name, result) in enumerate(runs.items())
        for source, bits in zip(result["source"].values.tolist(), result.values, strict=True)
    ]
    label_names = dict.fromkeys(result.attrs["by"] for result in runs.values())
    return theme.create_figure(
        traces,
        f"What prompt choice tells about {theme.format_legend_name(*label_names)}",
        theme.format_caption(runs),
        xaxis=theme.create_axis("part, from head to feet", dtick=1),
        yaxis=theme.create_axis("mutual information, bits", rangemode="tozero"),
        showlegend=True,
    )
