"""Embeddings and their closed-set scores."""

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from workbench.analysis.projection import project
from workbench.core.labels import encode_labels, get_unique_labels
from workbench.core.provenance import ResultType, get_result_type
from workbench.core.validation import validate_choice
from workbench.plot import theme

MAX_LEGEND_SIZE = 12


def embeddings(points: xr.DataArray, *, by: str = "subject") -> go.Figure:
    """Draw embeddings in two dimensions.

    Parameters
    ----------
    points
        The result of ``wb.project``, or embeddings, which are projected by PCA.
    by
        The coordinate over ``sequence`` that sets the colours.

    Returns
    -------
    A scatter plot with one trace for each label, or with a colour bar for a numeric coordinate.

    Examples
    --------
    >>> embeddings = wb.embed("gei", wb.data.demo().sel(subject=["001", "002"], view="090"))
    >>> [trace.name for trace in wb.plot.embeddings(embeddings).data]
    ['001', '002']
    """
    points = points if get_result_type(points) is ResultType.PROJECTION else project(points)
    points = theme.get_single_run(points, ResultType.PROJECTION)
    validate_choice("label", by, [str(name) for name, label in points.coords.items() if label.dims == ("sequence",)])
    values, sequence_names = points[by].values, np.array(theme.escape_labels(points["sequence"]))

    def create_scatter(indices: np.ndarray, name: str, **marker_style: object) -> theme.Trace:
        return {
            "type": "scatter",
            "mode": "markers",
            "x": points.values[indices, 0],
            "y": points.values[indices, -1],
            "name": theme.escape_text(name),
            "marker": marker_style | {"size": 6, "opacity": 0.85},
            "text": sequence_names[indices],
            "customdata": indices[:, None],
            "meta": ["position"],
            "hoverinfo": "text",
        }

    if values.dtype.kind in "fi":
        colorbar = theme.create_colorbar(theme.escape_text(by))
        traces = [
            create_scatter(np.arange(len(points)), by, color=values, colorscale=theme.SEQUENTIAL, colorbar=colorbar)
        ]
    else:
        labels = get_unique_labels(values)
        style_count = len(theme.PALETTE) * len(theme.SYMBOLS)  # beyond this count, labels reuse styles
        styles = encode_labels(values, labels) % style_count
        traces = [
            create_scatter(
                np.flatnonzero(styles == style),
                label,
                color=theme.PALETTE[style % len(theme.PALETTE)],
                symbol=theme.SYMBOLS[style % len(theme.SYMBOLS)],
            )
            for style, label in enumerate(labels[:style_count])
        ]
    method = points.attrs["projection"].upper()
    return theme.create_figure(
        traces,
        f"Embeddings by {theme.escape_text(by)}",
        theme.format_caption(points),
        height=420,
        showlegend=1 < len(traces) <= MAX_LEGEND_SIZE,
        dragmode="lasso",
        xaxis=theme.create_axis(f"{method} 1", showticklabels=False),
        yaxis=theme.create_axis(f"{method} 2", showticklabels=False),
    )


def views(scores: xr.Dataset, *, condition: str | None = None) -> go.Figure:
    """Draw rank-1 for each pair of probe view and gallery view.

    Parameters
    ----------
    scores
        The result of ``wb.evaluate``.
    condition
        The probe condition to draw. By default the figure averages over the conditions.

    Returns
    -------
    A heatmap over (probe view, gallery view), in percent.

    Examples
    --------
    >>> walks = wb.data.demo().sel(subject=["001", "002"], view=["054", "090"])
    >>> wb.plot.views(wb.evaluate(wb.embed("gei", walks))).data[0].x
    ('054', '090')
    """
    scores = theme.get_single_run(scores, ResultType.SCORES)
    conditions = scores["condition"].values.tolist()
    if condition is not None:
        validate_choice("condition", condition, conditions)
        conditions = [condition]
    rank1 = scores.isel(rank=0)["rank1"].sel(condition=conditions).mean("condition")
    x, y = ([label or "all" for label in theme.escape_labels(rank1[dim])] for dim in ("gallery_view", "probe_view"))
    return theme.create_figure(
        [theme.create_heatmap(rank1, x=x, y=y, zmin=0, zmax=100, texttemplate="%{z:.0f}", xgap=1, ygap=1)],
        theme.format_legend_name("Rank-1 (%) by view", conditions[0] if len(conditions) == 1 else ""),
        theme.format_caption(scores),
        height=380,
        xaxis=theme.create_axis("gallery view", type="category", showgrid=False),
        yaxis=theme.create_axis("probe view", type="category", showgrid=False, autorange="reversed"),
    )


def cmc(scores: theme.Runs) -> go.Figure:
    """Draw the cumulative match characteristic: the percentage of probes whose mate is within each rank.

    Solid lines rank gallery entries, as OpenGait does. Where ranking subjects gives another curve, because subjects
    have several entries, it is drawn dotted.

    Parameters
    ----------
    scores
        The result of ``wb.evaluate``, or a dict of them.

    Returns
    -------
    One line for each run, condition and type of rank.

    Examples
    --------
    >>> walks = wb.data.demo().sel(subject=["001", "002"], view=["054", "090"])
    >>> figure = wb.plot.cmc(wb.evaluate(wb.embed("gei", walks)))
    >>> figure.layout.xaxis.title.text
    'rank among gallery entries...'
    """
    runs = theme.get_runs(scores, ResultType.SCORES)
    entry_lines, subject_lines = list[theme.Trace](), list[theme.Trace]()
    for name, result in runs.items():
        result = result.isel(probe_view=0, gallery_view=0)  # the curves average the views, whichever were selected
        conditions = result["condition"].values.tolist() if "condition" in result["cmc"].dims else [""]
        for index, condition in enumerate(conditions):
            curves, style = result.isel(condition=index), len(entry_lines)
            by_entry, by_subject = curves["cmc"], curves.get("cmc_by_subject", curves["cmc"])  # format 1 lacks it
            label = theme.format_legend_name(name, condition)
            entry_lines.append(theme.create_line(curves["rank"], by_entry, label or "among entries", style))
            if not np.allclose(by_entry, by_subject, equal_nan=True):
                label = theme.format_legend_name(name, condition, "among subjects")
                subject_lines.append(theme.create_line(curves["rank"], by_subject, label, style, dash=2, markers=False))
    traces = entry_lines + subject_lines
    axis_title = "rank among gallery entries" + (", or subjects (dotted)" if subject_lines else "")
    has_views = any(any(result["probe_view"].values) for result in runs.values())
    return theme.create_figure(
        traces,
        "Cumulative match curve",
        theme.format_caption(runs, "mean over all views" if has_views else ""),
        height=380,
        xaxis=theme.create_axis(axis_title, tickvals=[1, 5, 10, 15, 20]),
        yaxis=theme.create_axis("found within rank", ticksuffix="%"),
    )


def ablation(tables: theme.Runs) -> go.Figure:
    """Draw each variant's rank-1, with its standard deviation over the seeds.

    Parameters
    ----------
    tables
        The result of ``wb.ablate``, or a dict of them.

    Returns
    -------
    One marker for each run and variant.

    Examples
    --------
    >>> walks = wb.data.demo().sel(subject=["001", "002", "003", "004"], view="090")
    >>> tiny = {"steps": 1, "widths": (8, 8, 16), "channels": 16, "batch": (2, 2), "frames": (4, 4)}
    >>> table = wb.ablate(walks[:8], walks[8:], variants={"no prompts": {"k": 0}}, seeds=[0], out="ablation", **tiny)
    >>> wb.plot.ablation(table).data[0].y.tolist()
    ['baseline', 'no prompts']
    """
    runs, traces = theme.get_runs(tables, ResultType.ABLATION), []
    for run_index, (name, table) in enumerate(runs.items()):
        rank1 = table["mean_rank1"].values.reshape(table.sizes["variant"], table.sizes["seed"], -1).mean(-1)
        error_bars = {"array": rank1.std(1, ddof=int(rank1.shape[1] > 1)), "thickness": 1.5}
        variants = theme.escape_labels(table["variant"])
        traces.append(
            theme.create_line(
                rank1.mean(1), variants, theme.escape_text(name), run_index, mode="markers", error_x=error_bars
            )
        )
    variant_count = len({variant for trace in traces for variant in trace["y"]})
    return theme.create_figure(
        traces,
        "Ablation, each variant retrained",
        theme.format_caption(runs, "bars: deviation over seeds"),
        scattermode="group",
        xaxis=theme.create_axis("rank-1", ticksuffix="%"),
        yaxis={"type": "category", "range": [variant_count - 0.5, -0.5]},
    )
