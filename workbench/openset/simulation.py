"""The embeddings that a rejector is fitted on, and searches of galleries that are simulated from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
import xarray as xr
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from workbench.core.errors import WorkbenchError
from workbench.openset.cohort import SearchResult, SubjectRanker, get_gallery_size
from workbench.retrieval.distances import DistanceIndex, convert_to_tensor
from workbench.retrieval.protocols import Protocol

MIN_SUBSAMPLE_SUBJECT_COUNT, MAX_SUBJECT_COUNT, MAX_SEQUENCE_COUNT = 60, 1000, 6000  # distances are held in memory
GALLERY_SUBJECT_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
MAX_PROBE_COUNT = 96  # in each simulated gallery, of mated and of non-mated probes
Indices = NDArray[np.intp]


@dataclass(frozen=True)
class CalibrationSet:
    """Labelled embeddings, with the roles that their protocol gives them."""

    embeddings: Tensor  # (sequence, part, channel)
    source_indices: Indices  # rows of the embeddings that the user passed
    subject_ids: Indices
    view_ids: Indices  # all equal, unless the protocol searches by view
    probe_mask: NDArray[np.bool_]
    gallery_mask: NDArray[np.bool_]
    protocol_only: bool  # whether to simulate only the protocol's galleries
    gallery_per_subject: int | None = None

    @classmethod
    def from_embeddings(
        cls,
        embeddings: xr.DataArray,
        protocol: Protocol,
        *,
        protocol_only: bool = False,
        gallery_per_subject: int | None = None,
        seed: int = 0,
    ) -> Self:
        """Select the labelled rows, or a random subset of them that prefers subjects with several sequences."""
        names, subject_ids, counts = np.unique(embeddings["subject"].values, return_inverse=True, return_counts=True)
        is_labelled = names != ""
        if is_labelled.sum() < 2 or not (counts[is_labelled] > 1).any():
            raise WorkbenchError(
                f"Fitting a rejector needs two or more subjects, one of them with two or more walks, but embeddings "
                f"has {is_labelled.sum()} subjects and {counts[is_labelled].sum()} labelled walks. "
                "Embed more validation subjects, or use wb.openset.starter() with the starter model."
            )
        rng = np.random.default_rng(seed)
        candidates = rng.permutation(np.flatnonzero(is_labelled))
        candidates = candidates[np.argsort(counts[candidates] == 1, kind="stable")]
        subject_count = (counts[candidates].cumsum() <= MAX_SEQUENCE_COUNT).sum()
        selected_ids = candidates[: np.clip(subject_count, MIN_SUBSAMPLE_SUBJECT_COUNT, MAX_SUBJECT_COUNT)]
        indices = np.sort(rng.permutation(np.flatnonzero(np.isin(subject_ids, selected_ids)))[:MAX_SEQUENCE_COUNT])
        probe_mask, gallery_mask = protocol.roles(embeddings)
        view_ids = np.unique(protocol.get_views(embeddings), return_inverse=True)[1]
        return cls(
            convert_to_tensor(embeddings.values[indices]),
            indices,
            subject_ids[indices],
            view_ids[indices],
            probe_mask[indices],
            gallery_mask[indices],
            protocol_only,
            gallery_per_subject,
        )

    def __len__(self) -> int:
        return len(self.subject_ids)

    @cached_property
    def distances(self) -> Tensor:
        return torch.cat([block for _, block in DistanceIndex(self.embeddings).iter_blocks(self.embeddings)])

    @cached_property
    def mean_distance(self) -> float:
        """Rejectors divide distances by this, so that their decisions do not depend on the embeddings' scale."""
        return float(self.distances.mean())

    def select(self, mask: NDArray[np.bool_]) -> Self:
        names = ("embeddings", "source_indices", "subject_ids", "view_ids", "probe_mask", "gallery_mask")
        return replace(self, **{name: getattr(self, name)[mask] for name in names})

    def split_folds(self, fold_count: int, rng: np.random.Generator) -> list[tuple[Self, Self]]:
        """Return subject-disjoint (training, held-out) pairs."""
        order = rng.permutation(np.unique(self.subject_ids))
        masks = [np.isin(self.subject_ids, order[offset::fold_count]) for offset in range(fold_count)]
        return [(self.select(~mask), self.select(mask)) for mask in masks]


class SimulatedSearches(NamedTuple):
    result: SearchResult  # its probe and entry indices are rows of the calibration set
    outcomes: Tensor
    weights: Tensor  # in each gallery they sum to 1 over the mated probes, and over the non-mated ones
    gallery_sizes: Tensor  # (search, 2), as GallerySize

    @staticmethod
    def concat(searches: "Sequence[SimulatedSearches]") -> "SimulatedSearches":
        results, *columns = zip(*searches, strict=True)
        return SimulatedSearches(SearchResult.concat(results), *(torch.cat(column) for column in columns))


def sample_per_subject(
    indices: Indices, subject_ids: NDArray[Any], max_count: ArrayLike, rng: np.random.Generator
) -> Indices:
    """Draw at most ``max_count`` of each subject's ``indices``. ``max_count`` may have a value for each index."""
    order = rng.permutation(len(indices))
    draw_numbers = pd.Series(order).groupby(subject_ids[indices[order]]).cumcount().to_numpy()
    return np.sort(indices[order][draw_numbers < np.broadcast_to(max_count, len(indices))[order]])


def sample_probe_gallery_split(data: CalibrationSet, rng: np.random.Generator) -> tuple[Indices, Indices]:
    """Draw (probe indices, gallery indices): by the protocol's roles, or as a user might enrol subjects."""
    probes, gallery = np.flatnonzero(data.probe_mask), np.flatnonzero(data.gallery_mask)
    max_count = data.gallery_per_subject or (len(data) if data.protocol_only else rng.choice([1, 2, 4, 1000, 1000]))
    if len(gallery) and (data.protocol_only or rng.random() < 0.7):
        if data.protocol_only or rng.random() < 0.3:
            view_id = data.view_ids[rng.choice(gallery)]
            gallery = gallery[data.view_ids[gallery] == view_id]
            cross_view_probes = probes[data.view_ids[probes] != view_id]
            probes = cross_view_probes if len(cross_view_probes) else probes
        if np.isin(data.subject_ids[probes], data.subject_ids[gallery]).any():
            return probes, sample_per_subject(gallery, data.subject_ids, max_count, rng)
    half_counts = np.maximum(np.bincount(data.subject_ids)[data.subject_ids] // 2, 1)
    gallery = sample_per_subject(np.arange(len(data)), data.subject_ids, np.minimum(max_count, half_counts), rng)
    return np.setdiff1d(np.arange(len(data)), gallery), gallery


def _search_gallery(
    data: CalibrationSet, probes: Indices, gallery: Indices, rng: np.random.Generator
) -> SimulatedSearches | None:
    is_mated = np.isin(data.subject_ids[probes], data.subject_ids[gallery])
    mated, non_mated = (rng.permutation(group)[:MAX_PROBE_COUNT] for group in (probes[is_mated], probes[~is_mated]))
    if not len(mated) or not len(non_mated):
        return None
    rows, columns = torch.from_numpy(np.concatenate([mated, non_mated])), torch.from_numpy(gallery)
    subject_ids = torch.from_numpy(data.subject_ids)
    ranker = SubjectRanker(
        subject_ids[columns].unique(return_inverse=True)[1], lambda chunk: data.distances[columns[chunk, None], columns]
    )
    result = ranker.build_result(ranker.rank_subjects(data.distances[rows[:, None], columns]))
    result = result._replace(probe_indices=rows, entry_indices=columns[result.entry_indices])
    is_nearest_mate = subject_ids[result.entry_indices] == subject_ids[rows]
    outcomes = result.classify_outcomes(torch.arange(len(rows)) < len(mated), is_nearest_mate)
    # Equal total weights at every gallery size, so that the size does not predict the stranger rate.
    weights = torch.cat([torch.full((len(group),), 1 / len(group)) for group in (mated, non_mated)])
    gallery_sizes = torch.tensor(get_gallery_size(ranker.entry_counts)).expand(len(rows), -1)
    return SimulatedSearches(result, outcomes, weights, gallery_sizes)


def _iter_galleries(data: CalibrationSet, round_count: int, rng: np.random.Generator) -> Iterator[SimulatedSearches]:
    for _ in range(round_count):
        probes, gallery = sample_probe_gallery_split(data, rng)
        gallery_ids = np.unique(data.subject_ids[gallery])
        has_several_probe_subjects = len(np.unique(data.subject_ids[probes])) > 1
        max_size = max(min(len(gallery_ids) - 1, round(0.85 * len(gallery_ids))), 1)
        for size in [*(size for size in GALLERY_SUBJECT_COUNTS if size < 0.75 * max_size), max_size]:
            enrolled = gallery[np.isin(data.subject_ids[gallery], rng.choice(gallery_ids, size, replace=False))]
            queries = probes if has_several_probe_subjects else np.setdiff1d(np.arange(len(data)), enrolled)
            if searches := _search_gallery(data, queries, enrolled, rng):
                yield searches


def simulate_searches(folds: Sequence[CalibrationSet], round_count: int, rng: np.random.Generator) -> SimulatedSearches:
    """Search galleries from one subject up to nearly all of a fold's. The folds share ``round_count`` equally."""
    searches: list[SimulatedSearches] = []
    for fold in folds:
        previous_count = len(searches)
        while len(searches) == previous_count:  # repeat if no drawn subject had a second sequence
            searches += _iter_galleries(fold, round_count // len(folds), rng)
    return SimulatedSearches.concat(searches)
