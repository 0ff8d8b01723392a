"""Genuine and impostor pairs for the evidential paper's collectors (its section 3.4 and Figure 4)."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from workbench.openset.simulation import CalibrationSet, sample_per_subject

BATCH_SUBJECT_COUNT, SEQUENCES_PER_SUBJECT = 32, 8
BATCH_SIZE = BATCH_SUBJECT_COUNT * SEQUENCES_PER_SUBJECT
Triplets = tuple[Tensor, Tensor, Tensor]  # anchor, positive and negative indices


def _find_anchors(data: CalibrationSet) -> np.ndarray:
    """Return the indices of the sequences that have a positive."""
    return np.flatnonzero(np.bincount(data.subject_ids)[data.subject_ids] > 1)


def sample_triplets(data: CalibrationSet, count: int, rng: np.random.Generator) -> Triplets:
    order = np.argsort(data.subject_ids, kind="stable")
    anchors = rng.choice(_find_anchors(data), count)
    start, end = (
        np.searchsorted(data.subject_ids[order], data.subject_ids[anchors], side) for side in ("left", "right")
    )
    positives = order[start + (np.argsort(order)[anchors] - start + rng.integers(1, end - start)) % (end - start)]
    negatives = order[(end + rng.integers(len(order) - (end - start))) % len(order)]
    return torch.from_numpy(anchors), torch.from_numpy(positives), torch.from_numpy(negatives)


def hardest_among(data: CalibrationSet, anchors: Tensor, candidates: Tensor) -> Triplets:
    """Return each anchor with its farthest positive and its nearest negative among ``candidates``."""
    subject_ids = torch.from_numpy(data.subject_ids)
    distances = data.distances[anchors[:, None], candidates]
    is_genuine = subject_ids[anchors, None] == subject_ids[candidates]
    positives, negatives = distances.where(is_genuine, -1).argmax(1), distances.where(~is_genuine, torch.inf).argmin(1)
    return anchors, candidates[positives], candidates[negatives]


def _mine_batch(data: CalibrationSet, rng: np.random.Generator) -> Triplets:
    selected_ids = rng.permutation(np.unique(data.subject_ids[_find_anchors(data)]))[:BATCH_SUBJECT_COUNT]
    indices = np.flatnonzero(np.isin(data.subject_ids, selected_ids))
    batch = torch.from_numpy(sample_per_subject(indices, data.subject_ids, SEQUENCES_PER_SUBJECT, rng))
    return hardest_among(data, batch, batch if len(selected_ids) > 1 else torch.arange(len(data)))


def _mine_whole_set(data: CalibrationSet, rng: np.random.Generator) -> Triplets:
    anchors = torch.from_numpy(rng.permutation(_find_anchors(data))[:BATCH_SIZE])
    return hardest_among(data, anchors, torch.arange(len(data)))


MINERS: dict[str, Callable[[CalibrationSet, np.random.Generator], Triplets]] = {
    "batch": _mine_batch,
    "random": lambda data, rng: sample_triplets(data, BATCH_SIZE, rng),
    "whole": _mine_whole_set,
}
