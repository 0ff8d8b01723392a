"""The simplex of belief masses, Dirichlet densities, and the evidential loss."""

from collections.abc import Sequence

import numpy as np
import plotly.graph_objects as go
import torch

from workbench.core.errors import WorkbenchError
from workbench.core.labels import get_sequence_index
from workbench.core.provenance import ResultType
from workbench.core.validation import validate_integer
from workbench.openset.dirichlet import masses, misleading_kl, squared_error
from workbench.openset.rejector import MASSES
from workbench.plot import theme

SIMPLEX_HEIGHT = 3**0.5 / 2
VERTICES = np.array([[1, 0], [0, 0], [0.5, SIMPLEX_HEIGHT]])  # in the order of MASSES
HOVER_TEMPLATE = "%{text}<br>match %{customdata[1]:.2f}, uncertainty %{customdata[3]:.2f}<extra></extra>"
OUTCOME_STYLES = {
    "known": (theme.BLUE, "circle"),
    "mistaken": (theme.ORANGE, "diamond"),
    "stranger": (theme.PURPLE, "x"),
    "": (theme.GREY, "circle"),
}


def _create_simplex_layout(vertex_names: Sequence[str]) -> theme.Layout:
    anchors = ({"xanchor": "right", "yanchor": "top"}, {"xanchor": "left", "yanchor": "top"}, {"yanchor": "bottom"})
    outline = {"type": "path", "path": f"M0,0L1,0L0.5,{SIMPLEX_HEIGHT}Z", "line": {"color": theme.GREY, "width": 1}}
    return {
        "annotations": [
            {"x": x, "y": y, "text": name, "showarrow": False, **anchor}
            for (x, y), name, anchor in zip(VERTICES, vertex_names, anchors, strict=True)
        ],
        "shapes": [outline],
        "xaxis": theme.HIDDEN_AXIS | {"range": [-0.04, 1.04]},
        "yaxis": theme.HIDDEN_AXIS | {"range": [-0.1, SIMPLEX_HEIGHT + 0.09], "scaleanchor": "x"},
    }


def evidence(answers: theme.Runs, *, selected: int | str | None = None) -> go.Figure:
    """Draw each probe's match, mismatch and uncertainty masses. Probes in the shaded corner are accepted.

    Parameters
    ----------
    answers
        The result of ``gallery.identify``, or a dict of them.
    selected
        The index or name of a probe to circle.

    Returns
    -------
    A scatter plot on the simplex, with one trace for each run and outcome.

    Examples
    --------
    >>> embeddings = wb.embed("starter", wb.data.demo().sel(subject=["001", "002", "003"], view="090"))
    >>> enrolled, probes = wb.openset.leave_out(embeddings, subject="003")
    >>> wb.plot.evidence(wb.Gallery(enrolled, wb.openset.starter()).identify(probes)).layout.title.text
    'Evidence: accepted where match > ...'
    """
    runs, traces, layout = theme.get_runs(answers, ResultType.ANSWERS), [], _create_simplex_layout(MASSES)
    for run_index, (name, result) in enumerate(runs.items()):
        mass_values = np.stack([result[mass].values for mass in MASSES], axis=1)
        points, accepted = mass_values @ VERTICES, result["accepted"].values
        if np.array_equal(result["score"].values, mass_values[:, 0]):
            threshold = float(np.clip(result.attrs["cut"], 0, 1))
        else:  # the method thresholds a distance, and derives its masses from that
            threshold = float(mass_values[accepted, 0].min(initial=1))
        accept_region = {
            "type": "path",
            "path": f"M{threshold},0L1,0L{(1 + threshold) / 2},{(1 - threshold) * SIMPLEX_HEIGHT}Z",
            "line": {"color": theme.GREEN, "width": 1.5, "dash": theme.DASHES[run_index % len(theme.DASHES)]},
            "fillcolor": "rgba(0,158,115,0.12)",
            "layer": "below",
        }
        layout["shapes"].append(accept_region)
        for outcome, (color, symbol) in OUTCOME_STYLES.items():
            if not len(indices := np.flatnonzero(result["outcome"].values == outcome)):
                continue
            label = f"{outcome or 'unlabelled'}: {accepted[indices].sum()} of {len(indices)} accepted"
            symbol = f"{symbol}-open" if run_index % 2 else symbol
            scatter = {
                "type": "scatter",
                "mode": "markers",
                "x": points[indices, 0],
                "y": points[indices, 1],
                "name": theme.format_legend_name(name, label),
                "marker": {"color": color, "symbol": symbol, "size": 6, "opacity": 0.7},
                "text": theme.escape_labels(result["sequence"].values[indices]),
                "customdata": np.column_stack([indices, mass_values[indices]]),
                "meta": ["position", *MASSES],
                "hovertemplate": HOVER_TEMPLATE,
            }
            traces.append(scatter)
        if selected is not None and run_index == 0:
            x, y = points[get_sequence_index(result, selected)]
            bounds = {"x0": x - 0.025, "x1": x + 0.025, "y0": y - 0.025, "y1": y + 0.025}
            layout["shapes"].append({"type": "circle", **bounds, "line": {"color": theme.VERMILION, "width": 2}})
    title = f"Evidence: accepted where match > {threshold:.2f}" if len(runs) == 1 else "Evidence"
    return theme.create_figure(
        traces, title, theme.format_caption(runs), height=420, showlegend=True, hovermode="closest", **layout
    )


def _validate_evidence(amounts: Sequence[float]) -> np.ndarray:
    values = np.asarray(amounts, float)
    if values.shape not in ((2,), (3,)) or not np.isfinite(values).all() or (values < 0).any():
        raise WorkbenchError(f"amounts={amounts!r} must be two or three finite numbers of at least 0.")
    return values


def dirichlet(amounts: Sequence[float]) -> go.Figure:
    """Draw the Dirichlet density over class probabilities, with α = evidence + 1.

    Parameters
    ----------
    amounts
        The evidence for each of two or three classes.

    Returns
    -------
    A line for two classes, or a heatmap on the simplex for three.

    Examples
    --------
    >>> wb.plot.dirichlet([6, 2]).layout.title.subtitle.text
    'beliefs 0.60, 0.20 · uncertainty 0.20'
    """
    from scipy import stats  # slow to import

    values = _validate_evidence(amounts)
    *beliefs, uncertainty = masses(torch.from_numpy(values)).tolist()
    title = f"Dirichlet({', '.join(f'{value + 1:.3g}' for value in values)})"
    caption = f"beliefs {', '.join(f'{belief:.2f}' for belief in beliefs)} · uncertainty {uncertainty:.2f}"
    if len(values) == 2:
        probabilities = np.linspace(0, 1, 401)
        density = stats.beta.pdf(probabilities, *values + 1)
        return theme.create_figure(
            [theme.create_line(probabilities, density, "density", 0, markers=False, fill="tozeroy")],
            title,
            caption,
            xaxis=theme.create_axis("probability of the first class, a match"),
            yaxis=theme.create_axis("density", rangemode="tozero"),
        )
    x, y = np.linspace(0, 1, 141), np.linspace(0, SIMPLEX_HEIGHT, 122)
    third = np.broadcast_to(y[:, None] / SIMPLEX_HEIGHT, (len(y), len(x)))
    probabilities = np.stack([x - third / 2, 1 - x - third / 2, third])
    is_inside, density = (probabilities >= 0).all(0), np.full(third.shape, np.nan, np.float32)
    density[is_inside] = stats.dirichlet.pdf(probabilities[:, is_inside], values + 1)
    heatmap = theme.create_heatmap(
        density, x=x, y=y, zmin=0, zmax=np.nanmax(density), colorbar=theme.create_colorbar("density"), hoverinfo="z"
    )
    return theme.create_figure([heatmap], title, caption, **_create_simplex_layout(["class 1", "class 2", "class 3"]))


def evidence_loss(amounts: Sequence[float], *, truth: int = 0, kl_weight: float = 1.0) -> go.Figure:
    """Draw the two terms of the evidential loss.

    Parameters
    ----------
    amounts
        The evidence for each of two or three classes.
    truth
        The index of the true class.
    kl_weight
        The weight λ of the KL term.

    Returns
    -------
    A bar for the squared error and one for the weighted KL divergence.

    Examples
    --------
    >>> wb.plot.evidence_loss([0, 0]).layout.title.text
    'Loss 0.667'
    """
    values = torch.from_numpy(_validate_evidence(amounts))
    one_hot = torch.eye(len(values))[validate_integer("truth", truth, 0, len(values) - 1)]
    terms = {
        "squared error": float(squared_error(values, one_hot)),
        "λ × KL": kl_weight * float(misleading_kl(values, one_hot)),
    }
    bars = {
        "type": "bar",
        "x": list(terms),
        "y": list(terms.values()),
        "texttemplate": "%{y:.3f}",
        "marker": {"color": [theme.BLUE, theme.VERMILION]},
    }
    return theme.create_figure(
        [bars],
        f"Loss {sum(terms.values()):.3f}",
        f"if class {truth + 1} is the truth · λ = {kl_weight:g}",
        yaxis=theme.create_axis("loss", range=[0, max(2, 1.1 * max(terms.values()))]),
    )
