"""Rejectors that threshold a distance or a similarity."""

from numbers import Real

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.core.errors import WorkbenchError
from workbench.openset.calibration import compute_score_histograms
from workbench.openset.cohort import SearchResult
from workbench.openset.mining import sample_triplets
from workbench.openset.rejector import MatchScores, Rejector, State
from workbench.openset.simulation import CalibrationSet, simulate_searches

SIMULATION_ROUND_COUNT = 96
VERIFICATION_PAIR_COUNT = 10_000


class AcceptAll(Rejector):
    """Closed-set identification, which accepts every nearest entry."""

    @classmethod
    def learn(cls, data: CalibrationSet, held_out: list[CalibrationSet], rng: np.random.Generator) -> State:
        return {"cut": torch.tensor(-torch.inf)}

    def opinion(self, result: SearchResult, probes: Tensor, entries: Tensor) -> MatchScores:
        return MatchScores(-result.distance)


class Threshold(AcceptAll):
    """A threshold on the nearest distance, calibrated on simulated searches."""

    calibrated = True

    @classmethod
    def learn(cls, data: CalibrationSet, held_out: list[CalibrationSet], rng: np.random.Generator) -> State:
        searches = simulate_searches(held_out, SIMULATION_ROUND_COUNT, rng)
        return compute_score_histograms(-searches.result.distance, searches)


class Verification(AcceptAll):
    """The paper's baseline: a threshold at the equal error rate of random genuine and impostor pairs."""

    @classmethod
    def learn(cls, data: CalibrationSet, held_out: list[CalibrationSet], rng: np.random.Generator) -> State:
        distances = []
        for fold in held_out:
            anchors, positives, negatives = sample_triplets(fold, VERIFICATION_PAIR_COUNT // len(held_out), rng)
            distances += [fold.distances[anchors, positives], fold.distances[anchors, negatives]]
        # With equally many genuine and impostor pairs, the two error rates are equal at the pooled median.
        return {"cut": -torch.cat(distances).median()}


class Similarity(Rejector):
    """A fixed threshold on the cosine similarity of the probe and its nearest entry, averaged over the parts."""

    inline_option = "threshold"
    supports_metric = False

    @classmethod
    def learn(
        cls, data: CalibrationSet, held_out: list[CalibrationSet], rng: np.random.Generator, threshold: float = 0.9
    ) -> State:
        if not isinstance(threshold, Real) or not -1 <= threshold <= 1:
            raise WorkbenchError(f"threshold={threshold!r} is not a cosine. Use a number from -1 to 1.")
        return {"cut": torch.tensor(float(threshold))}

    def opinion(self, result: SearchResult, probes: Tensor, entries: Tensor) -> MatchScores:
        chunks = zip(result.probe_indices.split(1024), result.entry_indices.split(1024), strict=True)
        cosines = [F.cosine_similarity(probes[rows], entries[columns], -1, 1e-30) for rows, columns in chunks]
        return MatchScores(torch.cat(cosines).mean(1))
