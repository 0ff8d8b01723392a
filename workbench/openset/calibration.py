"""The operating point: a score threshold, read from the score distributions in simulated galleries of similar size."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import xarray as xr
from scipy.ndimage import gaussian_filter1d
from torch import Tensor

from workbench.core.device import Device
from workbench.core.labels import get_column
from workbench.openset.cohort import (
    MATED_CORRECT,
    MATED_INCORRECT,
    NON_MATED,
    GalleryIndex,
    GallerySize,
    encode_subjects,
)
from workbench.openset.simulation import SimulatedSearches
from workbench.retrieval.distances import convert_to_tensor

if TYPE_CHECKING:
    from workbench.openset.rejector import Rejector

BIN_COUNT = 192
SMOOTHING_SIGMA_BINS = 5
DEFAULT_STRANGER_RATE = 0.3
PRIOR_PROBE_COUNT = 4  # the weight of DEFAULT_STRANGER_RATE in an estimated rate
MAX_UNCORRECTED_SIZE_RATIO = 2  # of a gallery to the largest simulated one
CORRECTION_PROBE_COUNT, CORRECTION_GALLERY_COUNT = 600, 6


def compute_score_histograms(scores: Tensor, searches: SimulatedSearches) -> dict[str, Tensor]:
    """Return the state of a Calibration: ``counts`` over (gallery size, outcome, bin). It holds no embedding."""
    edges = torch.from_numpy(np.quantile(scores.numpy(), np.linspace(0, 1, BIN_COUNT + 1))).float()
    bins = torch.bucketize(scores.contiguous(), edges[1:-1])
    steps = torch.tensor([0.5, 2.0])  # the resolution of log2(subject count) and of log2(entries per subject)
    sizes, size_indices = ((searches.gallery_sizes.log2() / steps).round() * steps).unique(dim=0, return_inverse=True)
    counts = torch.zeros(len(sizes), 3, BIN_COUNT)
    counts.index_put_((size_indices, searches.outcomes, bins), searches.weights, accumulate=True)
    return {"edges": edges, "sizes": sizes, "counts": counts}


class Calibration:
    """The score distribution of each outcome, interpolated to a gallery of ``size``."""

    def __init__(self, state: Mapping[str, Tensor], size: GallerySize) -> None:
        self._edges = state["edges"].double().numpy()
        sizes = state["sizes"].numpy()
        size_distances = np.square(sizes - np.log2(size).clip(sizes.min(0), sizes.max(0))).sum(1)
        counts = np.tensordot(np.exp(2 * (size_distances.min() - size_distances)), state["counts"].numpy(), 1)
        self._histograms = counts / counts[NON_MATED].sum()
        self._densities = gaussian_filter1d(self._histograms, SMOOTHING_SIGMA_BINS, axis=1) + 1e-9

    def _interpolate_score(self, edge_index: float) -> float:
        return float(np.interp(edge_index, np.arange(BIN_COUNT + 1), self._edges))

    def _get_densities(self, scores: Tensor) -> np.ndarray:
        return self._densities[:, np.searchsorted(self._edges[1:-1], scores.numpy())]

    def find_accuracy_threshold(self, stranger_rate: float) -> float:
        """Return the threshold with the best expected accuracy. MATED_INCORRECT is an error on both sides of it."""
        gains = (1 - stranger_rate) * self._densities[MATED_CORRECT] - stranger_rate * self._densities[NON_MATED]
        first_bin = int(np.append(gains[::-1].cumsum()[::-1], 0).argmax())
        if first_bin == 0 and stranger_rate == 0:
            return -np.inf
        if first_bin in (0, BIN_COUNT):
            return self._interpolate_score(first_bin)
        return self._interpolate_score(first_bin + 0.5 - gains[first_bin] / (gains[first_bin] - gains[first_bin - 1]))

    def find_fpir_threshold(self, fpir: float) -> float:
        """Return the threshold that a fraction ``fpir`` of non-mated searches exceed."""
        cdf = np.append(0, (self._histograms[NON_MATED] + 1e-12).cumsum())
        return self._interpolate_score(float(np.interp(1 - fpir, cdf / cdf[-1], np.arange(BIN_COUNT + 1))))

    def compute_match_probability(self, scores: Tensor, stranger_rate: float) -> Tensor:
        joint = self._get_densities(scores) * np.array([1 - stranger_rate, 1 - stranger_rate, stranger_rate])[:, None]
        return torch.from_numpy(joint[MATED_CORRECT] / joint.sum(0)).float()

    def estimate_stranger_rate(self, scores: Tensor) -> float:
        """Estimate the non-mated fraction of these searches by expectation-maximisation."""
        densities, rate = self._get_densities(scores), DEFAULT_STRANGER_RATE
        for _ in range(100):
            non_mated = rate * densities[NON_MATED]
            posteriors = non_mated / (non_mated + (1 - rate) * (densities[MATED_CORRECT] + densities[MATED_INCORRECT]))
            rate = (posteriors.sum() + PRIOR_PROBE_COUNT * DEFAULT_STRANGER_RATE) / (len(scores) + PRIOR_PROBE_COUNT)
        return float(rate)


class SizeCorrection(NamedTuple):
    """Non-mated scores of a gallery's own entries: against subsets of the simulated size, and against all of it."""

    subset_scores: Tensor
    full_scores: Tensor

    def adjust_threshold(self, threshold: float) -> float:
        """Return the full-gallery threshold with the FPIR (at least 0.01) that ``threshold`` gives on the subsets.

        It is never below ``threshold``.
        """
        fpir = float((self.subset_scores > threshold).float().mean())
        return threshold if fpir == 1 else max(threshold, float(self.full_scores.quantile(1 - max(fpir, 0.01))))


def compute_size_correction(
    rejector: "Rejector", entries: xr.DataArray, entry_indices: np.ndarray, device: Device
) -> SizeCorrection | None:
    """Return the correction for the gallery ``entries[entry_indices]``, or None if the calibration covers its size."""
    if not rejector.calibrated or not len(entry_indices):
        return None
    subject_ids = encode_subjects(get_column(entries, "subject")[entry_indices])
    subject_count, simulated_count = int(subject_ids.max()) + 1, round(2 ** float(rejector.state["sizes"][:, 0].max()))
    if subject_count <= MAX_UNCORRECTED_SIZE_RATIO * simulated_count:
        return None

    def score_as_non_mated(probe_rows: Tensor, gallery_rows: Tensor) -> Tensor:
        index = GalleryIndex(entries[entry_indices[gallery_rows.numpy()]], rejector.transform, 1, device)
        probes = convert_to_tensor(entries.values[entry_indices[probe_rows.numpy()]])
        probe_ids, gallery_ids = subject_ids[probe_rows].numpy(), subject_ids[gallery_rows].numpy()
        result = index.search(probes, lambda rows: probe_ids[rows, None] == gallery_ids)
        return rejector.opinion(result, probes, index.embeddings).score

    generator, subset_scores = torch.Generator().manual_seed(0), []
    probe_rows = torch.randperm(len(subject_ids), generator=generator)[:CORRECTION_PROBE_COUNT]
    for chunk in probe_rows.chunk(CORRECTION_GALLERY_COUNT):
        subset_ids = torch.randperm(subject_count, generator=generator)[: max(simulated_count, 2)]
        subset_scores.append(score_as_non_mated(chunk, torch.isin(subject_ids, subset_ids).nonzero()[:, 0]))
    return SizeCorrection(torch.cat(subset_scores), score_as_non_mated(probe_rows, torch.arange(len(subject_ids))))
