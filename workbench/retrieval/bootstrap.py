"""Percentile intervals and paired differences, bootstrapped over subjects."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from workbench.core.errors import WorkbenchError, format_items

RESAMPLE_COUNT = 1000
TALLY_DIMS = ("subject", "condition", "probe_view", "gallery_view")
Floats = NDArray[np.floating[Any]]


def compute_percent(count: Any, total: Any) -> Floats:
    """Return ``100 * count / total``, or NaN where ``total`` is 0."""
    return 100 * count / np.where(total > 0, total, np.nan)


def get_cross_view_mask(probe_views: ArrayLike, gallery_views: ArrayLike) -> NDArray[np.bool_]:
    """Return the view pairs that the headline averages: those of different views, or else the only pair."""
    is_different = np.asarray(probe_views)[:, None] != np.asarray(gallery_views)
    return is_different if is_different.any() else ~is_different


def average_view_pairs(scores: Floats, pair_mask: NDArray[np.bool_]) -> Floats:
    """Return the unweighted mean over the last two axes, of the pairs in ``pair_mask`` that are not NaN."""
    is_scored = pair_mask & ~np.isnan(scores)
    return compute_percent(np.where(is_scored, scores, 0).sum((-2, -1)), is_scored.sum((-2, -1))) / 100


@lru_cache(1)
def _sample_bootstrap_weights(subject_count: int) -> Tensor:
    """Return how often each resample draws each subject. The seed is fixed, so that two results are paired."""
    draws = np.random.default_rng(0).integers(subject_count, size=(RESAMPLE_COUNT, subject_count))
    draws += subject_count * np.arange(RESAMPLE_COUNT)[:, None]
    counts = torch.bincount(torch.from_numpy(draws.ravel()), minlength=RESAMPLE_COUNT * subject_count)
    return counts.view(-1, subject_count).float()


def resample_rank1(correct_counts: NDArray[Any], search_counts: NDArray[Any], pair_mask: NDArray[np.bool_]) -> Floats:
    """Return mean rank-1 over (resample, condition), from counts over ``TALLY_DIMS``."""
    weights = _sample_bootstrap_weights(len(correct_counts))
    correct, total = (
        torch.tensordot(weights, torch.tensor(counts[..., pair_mask], dtype=torch.float32), 1)
        for counts in (correct_counts, search_counts)
    )
    is_scored = total > 0
    return (100 * correct.div_(total.clamp_(min=1)).sum(-1).double() / is_scored.sum(-1)).numpy()


def compute_interval(samples: Floats) -> Floats:
    """Return the 95% interval of each column as (column, 2), ignoring NaN."""
    return torch.from_numpy(samples).nanquantile(torch.tensor([0.025, 0.975], dtype=torch.float64), dim=0).T.numpy()


def _resample_headline(scores: xr.Dataset) -> Floats:
    counts = (scores.variables[name].transpose(*TALLY_DIMS).values for name in ("subject_hits", "subject_probes"))
    pair_mask = get_cross_view_mask(scores["probe_view"].values, scores["gallery_view"].values)
    return torch.from_numpy(resample_rank1(next(counts), next(counts), pair_mask)).nanmean(1, keepdim=True).numpy()


def compute_paired_difference(scores: xr.Dataset, reference: xr.Dataset) -> xr.Dataset:
    """Add ``headline`` and its ``difference`` from ``reference``, with intervals. Subjects are paired by name."""
    for dim in TALLY_DIMS:
        if unpaired := set(scores[dim].values.tolist()) ^ set(reference[dim].values.tolist()):
            raise WorkbenchError(
                f"A paired difference needs the same {dim} labels in both results, but only one has "
                f"{format_items(sorted(unpaired))}. Evaluate both on the same sequences."
            )
    if not np.array_equal(scores["subject"].values, reference["subject"].values):
        reference = reference.sel(subject=scores["subject"].values)
    samples, reference_samples = _resample_headline(scores), _resample_headline(reference)
    headline = float(scores["mean_rank1"].mean())
    return scores.drop_dims("subject").assign(
        headline=headline,
        headline_interval=("bound", compute_interval(samples)[0]),
        difference=headline - float(reference["mean_rank1"].mean()),
        difference_interval=("bound", compute_interval(samples - reference_samples)[0]),
    )
