"""A metric learnt from the fitting subjects, which shrinks the directions of high within-subject variance."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.core.device import linear
from workbench.openset.simulation import CalibrationSet, sample_probe_gallery_split

MIN_SUBJECT_COUNT = 8
MIN_THREE_FOLD_SUBJECT_COUNT = 30
MAX_DIRECTION_COUNT = 160
SHRINKAGE_STRENGTHS = (0.0, 0.03, 0.3, 3.0)
MIN_SEPARATION_GAIN = 0.01
Metric = Mapping[str, Tensor]


def compute_principal_directions(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the leading (direction, channel) directions of centred ``rows``, and the variance along each."""
    _, singular_values, directions = torch.svd_lowrank(rows, q=min(count, *rows.shape), niter=3)
    return directions.T.contiguous(), singular_values.square() / len(rows)


def _fit_candidates(data: CalibrationSet) -> list[Metric]:
    """Return one metric for each of SHRINKAGE_STRENGTHS."""
    flat = data.embeddings.flatten(1)
    center = flat.mean(0)
    _, subject_ids, counts = torch.from_numpy(data.subject_ids).unique(return_inverse=True, return_counts=True)
    subject_means = torch.zeros(len(counts), flat.shape[1]).index_add_(0, subject_ids, flat) / counts[:, None]
    residuals = (flat - subject_means[subject_ids]) / (flat - center).std().clamp(min=1e-30)
    directions, variances = compute_principal_directions(residuals, MAX_DIRECTION_COUNT)
    relative_variances = variances / variances.mean().clamp(min=1e-12)
    shrinkages = [1 - (1 + strength * relative_variances).rsqrt() for strength in SHRINKAGE_STRENGTHS]
    return [{"centre": center, "directions": directions, "shrinkage": shrinkage} for shrinkage in shrinkages]


def apply_metric(metric: Metric, embeddings: Tensor) -> Tensor:
    """Map (sequence, part, channel) embeddings to the metric's space, where they have one part and unit length."""
    flat = F.normalize(embeddings.flatten(1) - metric["centre"], eps=1e-30)
    flat = flat - linear(linear(flat, metric["directions"]) * metric["shrinkage"], metric["directions"].T.contiguous())
    return F.normalize(flat)[:, None]


def _transform_set(metric: Metric, data: CalibrationSet) -> CalibrationSet:
    return replace(data, embeddings=apply_metric(metric, data.embeddings))


def _measure_separation(data: CalibrationSet, seed: int) -> float:
    """Return the mean of rank-1 and of the probability that a genuine distance is below a nearest-impostor one."""
    rng, subject_ids, scores = np.random.default_rng(seed), torch.from_numpy(data.subject_ids), []
    for _ in range(4):
        probes, gallery = map(torch.from_numpy, sample_probe_gallery_split(data, rng))
        distances, is_mate = data.distances[probes[:, None], gallery], subject_ids[probes, None] == subject_ids[gallery]
        genuine, impostor = (distances.where(mask, torch.inf).amin(1)[is_mate.any(1)] for mask in (is_mate, ~is_mate))
        win_fractions = 1 - torch.searchsorted(impostor.sort().values, genuine, right=True) / max(len(impostor), 1)
        scores.append(((genuine < impostor).float().mean() + win_fractions.mean()) / 2)
    return float(torch.stack(scores).nanmean())


def learn_metric(data: CalibrationSet, rng: np.random.Generator) -> tuple[Metric | None, list[CalibrationSet]]:
    """Return the metric that cross-validation selects, or None if none beats the plain distance.

    Also return the folds to calibrate on, each transformed by a metric that was fitted without its subjects.
    """
    if (np.bincount(data.subject_ids) > 1).sum() < MIN_SUBJECT_COUNT:
        return None, [data]
    # Two folds leave larger galleries to simulate, and three give metrics that are closer to the final one.
    fold_counts = (2, 3 if len(np.unique(data.subject_ids)) >= MIN_THREE_FOLD_SUBJECT_COUNT else 2)
    folds = [
        (_fit_candidates(train), held_out) for count in fold_counts for train, held_out in data.split_folds(count, rng)
    ]
    gains = np.zeros(len(SHRINKAGE_STRENGTHS))
    for seed, (metrics, held_out) in enumerate(folds):
        gains += [_measure_separation(_transform_set(metric, held_out), seed) for metric in metrics]
        gains -= _measure_separation(held_out, seed)
    best = int(gains.argmax())
    if not gains[best] / len(folds) > MIN_SEPARATION_GAIN:
        return None, [data]
    return _fit_candidates(data)[best], [_transform_set(metrics[best], held_out) for metrics, held_out in folds]
