"""The curves of a training run."""

import plotly.graph_objects as go

from workbench.core.provenance import ResultType
from workbench.core.validation import validate_choice
from workbench.plot import theme

HEALTH_LABELS = {
    "validation_rank1": "validation rank-1",
    "active_triplets": "active triplets",
    "prompts_in_use": "prompts in use",
}
NON_LOSS_VARIABLES = (*HEALTH_LABELS, "spread", "restarts", "learning_rate")
TITLES = {
    "losses": "Losses",
    "health": "Signs of health",
    "restarts": "Prompt restarts, in all",
    "spread": "Distance between people",
}


def training(histories: theme.Runs, *, show: str = "losses") -> go.Figure:
    """Draw a run's history against the training step.

    Parameters
    ----------
    histories
        A run, its ``history``, or a dict of histories.
    show
        ``"losses"``; ``"health"`` (validation rank-1, active triplets, prompt usage); ``"restarts"``; or ``"spread"``.

    Returns
    -------
    One line for each run and variable.

    Examples
    --------
    >>> walks = wb.data.demo().sel(subject=["001", "002"], view="090")
    >>> run = wb.train(walks, out="plotted", steps=1, widths=(8, 8, 16), channels=16, batch=(2, 2), frames=(4, 4))
    >>> wb.plot.training(run.history).layout.title.text
    'Losses'
    """
    validate_choice("show", show, TITLES)
    runs, traces = theme.get_runs(getattr(histories, "history", histories), ResultType.HISTORY), []
    for run_index, (name, history) in enumerate(runs.items()):
        groups = {
            "losses": [variable for variable in history.data_vars if variable not in NON_LOSS_VARIABLES],
            "health": list(HEALTH_LABELS),
        }
        for style, variable in enumerate(groups.get(show, [show])):
            if variable in history:
                curve = history[variable].dropna("step")
                label = theme.format_legend_name(name, HEALTH_LABELS.get(variable, variable.replace("_", " ")))
                is_sparse = variable == "validation_rank1"
                traces.append(theme.create_line(curve["step"], curve, label, style, dash=run_index, markers=is_sparse))
    return theme.create_figure(
        traces,
        TITLES[show],
        theme.format_caption(runs),
        xaxis=theme.create_axis("step", range=[0, 1.02 * max(history.attrs["steps"] for history in runs.values())]),
        yaxis=theme.PERCENT if show == "health" else {"rangemode": "tozero"},
        showlegend=show in ("losses", "health"),
    )
