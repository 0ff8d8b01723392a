"""Scores as window, k and length vary, each paired with a reference setting."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.levels import Level
from workbench.core.progress import create_progress_bar
from workbench.core.provenance import Provenance, ResultType, get_provenance
from workbench.models.model import Model
from workbench.retrieval.bootstrap import compute_paired_difference
from workbench.retrieval.evaluation import evaluate

EmbedFunction = Callable[..., xr.DataArray]  # takes the keywords window and k


def get_window_label(window: float | None) -> float:
    return np.inf if window is None else window


def _stack_scores(rows: Sequence[Sequence[xr.Dataset]], dims: Sequence[str]) -> xr.Dataset:
    unlabelled = [[scores.drop_vars("provenance") for scores in row] for row in rows]
    return xr.combine_nested(unlabelled, list(dims), data_vars="all", combine_attrs="drop")


def sweep_settings(embed: EmbedFunction, models: Sequence[Sequence[Model]]) -> xr.Dataset:
    """Score a (window, k) grid of one model's settings against the trained setting, which ``embed()`` gives."""
    if not models or not models[0]:
        raise WorkbenchError("A sweep needs at least one window and one k, as in sweep(window=[8, 16], k=[0, 6]).")
    reference, rows = evaluate(embed()), []
    with create_progress_bar("Sweeping", len(models) * len(models[0]), "settings") as bar:
        for row in models:
            scores = [evaluate(embed(window=model.window, k=model.k)) for model in row]
            rows.append([compute_paired_difference(result, reference) for result in scores])
            bar.update(len(row))
    axes = {"window": [get_window_label(row[0].window) for row in models], "k": [model.k for model in models[0]]}
    provenance = get_provenance(reference)
    sweep = _stack_scores(rows, ["window", "k"]).transpose("window", "k", ...).assign_coords(axes)
    sweep = sweep.assign_attrs(trained_window=provenance.window, trained_k=provenance.k)
    if any(model.level != provenance.level for row in models for model in row):
        provenance = provenance.replace(level=Level.AS_TRAINED)
    return provenance.replace(window=None, k=None).attach(sweep, ResultType.SWEEP)


def sweep_lengths(embedders: Mapping[int, EmbedFunction], model: Model) -> xr.Dataset:
    """Score each frame count with the model's window and without a mask, paired with the latter."""
    masks = {f"window {model.window}": model.window, "no mask": None} if model.window else {"no mask": None}
    scores = [[evaluate(embed(window=window, k=model.k)) for window in masks.values()] for embed in embedders.values()]
    rows = [[compute_paired_difference(result, row[-1]) for result in row] for row in scores]
    sweep = _stack_scores(rows, ["frames", "mask"]).transpose("mask", "frames", ...)
    sweep = sweep.assign_coords(mask=list(masks), frames=list(embedders))
    provenance = Provenance.merge(get_provenance(row[0]) for row in scores)
    return provenance.replace(test_set="").attach(sweep, ResultType.LENGTHS)
