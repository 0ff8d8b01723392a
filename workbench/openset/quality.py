"""Probe quality: whether an embedding lies within the range of the fitting embeddings."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from workbench.openset.metric import compute_principal_directions
from workbench.openset.simulation import CalibrationSet

MAX_DIRECTION_COUNT = 32


def _compute_log_norms(state: Mapping[str, Tensor], embeddings: Tensor) -> Tensor:
    """Return (sequence, 3) log norms: of the embedding, of its whitened principal components, and of the residual."""
    flat = (embeddings.flatten(1) - state["origin"]) / state["unit"]
    components = flat @ state["axes"].T
    vectors = (flat, components / state["spreads"], flat - components @ state["axes"])
    return torch.stack([vector.norm(dim=1) for vector in vectors], dim=1).clamp(1e-3, 1e15).log()


def fit_quality_model(data: CalibrationSet, rng: np.random.Generator) -> dict[str, Tensor]:
    """Fit the subspace on half of the subjects and the range on all, so that the range covers unseen subjects."""
    flat = data.split_folds(2, rng)[0][1].embeddings.flatten(1)
    origin, unit = flat.mean(0), torch.tensor(data.mean_distance)
    direction_count = max(min(MAX_DIRECTION_COUNT, min(flat.shape) // 4), 1)
    axes, variances = compute_principal_directions((flat - origin) / unit, direction_count)
    state = {"origin": origin, "unit": unit, "axes": axes, "spreads": variances.sqrt().clamp(min=1e-3)}
    log_norms = _compute_log_norms(state, data.embeddings)
    bounds = log_norms.quantile(torch.tensor([0.005, 0.995]), dim=0)
    return state | {"usual": bounds, "tolerance": log_norms.std(0).clamp(min=0.05)}


def compute_quality(state: Mapping[str, Tensor], embeddings: Tensor) -> Tensor:
    """Return 1 for an embedding within the fitted range, decaying exponentially to 0 outside it."""
    log_norms, (low, high) = _compute_log_norms(state, embeddings), state["usual"]
    excess = torch.maximum(low - log_norms, log_norms - high).relu() / state["tolerance"]
    return (-excess.amax(1)).exp()
