"""Open-set measures of one set of searches, in percent. A higher score means a more likely match."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench.openset.cohort import MATED_CORRECT, NON_MATED
from workbench.retrieval.bootstrap import Floats, compute_percent

FPIR_PERCENTS = np.array([0.1, 0.2, 0.5, 1, 2, 3, 5, 7, 10, 15, 20, 30, 40, 50, 70, 90])
COVERAGE_PERCENTS = np.arange(2, 101, 2)
CONFIDENCE_PERCENTS = np.arange(5, 100, 10)
COORDINATES = {"fpir": FPIR_PERCENTS, "coverage": COVERAGE_PERCENTS, "confidence": CONFIDENCE_PERCENTS}
Outcomes = NDArray[np.integer[Any]]


def find_thresholds(non_mated_scores: Floats, fpir_percent: ArrayLike) -> Floats:
    """Return the lowest thresholds that at most ``fpir_percent`` of ``non_mated_scores`` exceed."""
    if not len(non_mated_scores):
        return np.full(np.shape(fpir_percent), np.nan)
    ranks = np.floor(np.asarray(fpir_percent) / 100 * len(non_mated_scores) + 1e-9).astype(int)
    return np.sort(non_mated_scores)[::-1][ranks]


def _count_above(scores: Floats, thresholds: Floats) -> Floats:
    return np.where(np.isnan(thresholds), np.nan, len(scores) - np.searchsorted(np.sort(scores), thresholds, "right"))


def compute_fnir(scores: Floats, outcomes: Outcomes, fpir_percent: ArrayLike) -> Floats:
    """Return the percentage of mated searches that are rejected or incorrect at each FPIR."""
    thresholds = find_thresholds(scores[outcomes == NON_MATED], fpir_percent)
    correct_count = _count_above(scores[outcomes == MATED_CORRECT], thresholds)
    return 100 - compute_percent(correct_count, (outcomes != NON_MATED).sum())


def compute_accuracy(scores: Floats, outcomes: Outcomes, thresholds: Floats) -> Floats:
    """Return the percentage of searches that are correct and accepted, or non-mated and rejected, at each threshold."""
    non_mated_scores = scores[outcomes == NON_MATED]
    true_reject_count = len(non_mated_scores) - _count_above(non_mated_scores, thresholds)
    return 100 * (_count_above(scores[outcomes == MATED_CORRECT], thresholds) + true_reject_count) / len(scores)


def compute_auroc(scores: Floats, outcomes: Outcomes) -> float:
    """Return the area under the ROC curve of mated against non-mated searches, or NaN if either is absent."""
    from sklearn.metrics import roc_auc_score  # slow to import

    is_mated = outcomes != NON_MATED
    return 100 * roc_auc_score(is_mated, scores) if 0 < is_mated.sum() < len(is_mated) else np.nan


def compute_reliability(probabilities: Floats, outcomes: Outcomes) -> tuple[Floats, Floats, Floats]:
    """Return each bin's mean predicted probability and observed frequency, and the expected calibration error."""
    bin_count = len(CONFIDENCE_PERCENTS)
    bins = np.minimum(probabilities * bin_count, bin_count - 1).astype(int)
    counts, predicted, observed = (
        np.bincount(bins, weights, bin_count) for weights in (None, probabilities, outcomes == MATED_CORRECT)
    )
    calibration_error = compute_percent(np.abs(predicted - observed).sum(), counts.sum())
    return compute_percent(predicted, counts), compute_percent(observed, counts), calibration_error


def compute_risk(scores: Floats, outcomes: Outcomes) -> Floats:
    """Return the error rate among the highest-scoring searches, for each of COVERAGE_PERCENTS."""
    order = np.argsort(-scores)
    # Interpolating within tied scores makes the curve independent of the order of the probes.
    tie_ends = np.append(np.flatnonzero(np.diff(scores[order])), len(order) - 1)
    error_counts = np.cumsum(outcomes[order] != MATED_CORRECT)[tie_ends]
    search_counts = COVERAGE_PERCENTS / 100 * len(order)
    return compute_percent(
        np.interp(search_counts, np.append(0, tie_ends + 1), np.append(0, error_counts)), search_counts
    )
