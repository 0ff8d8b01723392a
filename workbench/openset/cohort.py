"""Search a gallery by subject, and describe each search by the distances to its cohort of other subjects."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from workbench.core.device import Device
from workbench.core.labels import get_column
from workbench.data.protocols import Exclusion
from workbench.retrieval.distances import TILE_SIZE, DistanceIndex, convert_to_tensor

COHORT_SIZE = 10
NEIGHBOR_COUNT = 5
MATED_CORRECT, MATED_INCORRECT, NON_MATED = range(3)  # the order of axis 1 of a saved rejector's state.counts
OUTCOME_LABELS = ("known", "mistaken", "stranger")


class GallerySize(NamedTuple):
    subject_count: int
    entries_per_subject: float


class SubjectRanking(NamedTuple):
    """Each probe's nearest subjects, as (probe, rank) tensors. ``all_distances`` is (probe, subject)."""

    subject_ids: Tensor
    entry_indices: Tensor
    distances: Tensor
    mean_distances: Tensor
    all_distances: Tensor

    def has_mate(self, probe_ids: Tensor) -> Tensor:
        """Return whether each probe's subject, which is -1 if not enrolled, has an entry that is not excluded."""
        return (probe_ids >= 0) & self.all_distances[torch.arange(len(probe_ids)), probe_ids].isfinite()


class SearchResult(NamedTuple):
    """What a rejector scores, with one row for each search.

    The columns of ``context`` are mean distances, or NaN where the gallery has none. Four are from the probe: to the
    nearest subject's entries, to the second subject, to the cohort, and to all other subjects. Two are from the
    nearest entry: to its neighbouring subjects, and to its own subject's other entries.
    """

    probe_indices: Tensor
    entry_indices: Tensor
    distance: Tensor
    context: Tensor
    cohort_size: Tensor

    @staticmethod
    def concat(results: "Sequence[SearchResult]") -> "SearchResult":
        return SearchResult(*(torch.cat(column) for column in zip(*results, strict=True)))

    def classify_outcomes(self, is_mated: Tensor, is_nearest_mate: Tensor) -> Tensor:
        """Return each search's outcome. As in ``retrieval.ranking``, an impostor at the mate's distance outranks it."""
        is_tied = self.context[:, 1] <= self.distance
        return torch.where(is_mated, torch.where(is_nearest_mate & ~is_tied, MATED_CORRECT, MATED_INCORRECT), NON_MATED)


def encode_subjects(subjects: NDArray[np.str_]) -> Tensor:
    """Return consecutive subject ids. Each unlabelled entry is a subject of its own."""
    subject_ids = pd.factorize(np.where(subjects == "", None, subjects))[0]  # type: ignore[call-overload]
    is_unlabelled = subject_ids < 0
    subject_ids[is_unlabelled] = subject_ids.max() + 1 + np.arange(is_unlabelled.sum())
    return torch.from_numpy(subject_ids)


def get_gallery_size(entry_counts: Tensor) -> GallerySize:
    """Return the size of a gallery from each subject's entry count. An empty one counts as one entry."""
    return (
        GallerySize(len(entry_counts), float(entry_counts.float().mean())) if len(entry_counts) else GallerySize(1, 1)
    )


def _compute_finite_mean(values: Tensor) -> Tensor:
    return values.nan_to_num(torch.nan, posinf=torch.nan).nanmean(-1)


class SubjectRanker:
    """Ranks a gallery's subjects. ``get_entry_distances`` maps entry indices to their distances to every entry.

    A ranking keeps ``depth`` subjects, so that one search serves many galleries, each with other subjects removed.
    """

    def __init__(self, subject_ids: Tensor, get_entry_distances: Callable[[Tensor], Tensor], depth: int = 1) -> None:
        self.subject_ids, self._get_entry_distances = subject_ids, get_entry_distances
        self.entry_counts = torch.bincount(subject_ids)
        self.subject_count = len(self.entry_counts)
        self._depth = min(max(depth, COHORT_SIZE + 1), self.subject_count)
        self._is_cached = torch.zeros(len(subject_ids), dtype=torch.bool)
        self._neighbor_ids = torch.zeros(len(subject_ids), self._depth, dtype=torch.long)
        self._neighbor_distances = torch.zeros(len(subject_ids), self._depth)
        self._genuine_distances = torch.zeros(len(subject_ids))

    def find_subject_ids(self, probe_subjects: NDArray[np.str_], gallery_subjects: NDArray[np.str_]) -> Tensor:
        """Return the id of each probe's subject, or -1 if it is unlabelled or not among ``gallery_subjects``."""
        ids = dict(zip(gallery_subjects.tolist(), self.subject_ids.tolist(), strict=True)) | {"": -1}
        return torch.tensor([ids.get(subject, -1) for subject in probe_subjects.tolist()])

    def _reduce_by_subject(self, values: Tensor, initial: float, reduction: str) -> Tensor:
        output = values.new_full((len(values), self.subject_count), initial)
        return output.scatter_reduce_(1, self.subject_ids.expand_as(values), values, reduction)

    def _average_by_subject(self, distances: Tensor) -> Tensor:
        is_finite = distances.isfinite()
        if is_finite.all():
            return self._reduce_by_subject(distances, 0, "sum") / self.entry_counts
        totals = self._reduce_by_subject(distances.where(is_finite, 0), 0, "sum")
        return totals / self._reduce_by_subject(is_finite.float(), 0, "sum")

    def rank_subjects(self, distances: Tensor) -> SubjectRanking:
        """``distances`` is (probe, entry), and infinite for excluded pairs."""
        all_distances = self._reduce_by_subject(distances, torch.inf, "amin")
        nearest_distances, subject_ids = all_distances.topk(self._depth, largest=False)
        entry_count = len(self.subject_ids)
        is_subject_minimum = distances == all_distances[:, self.subject_ids]
        candidates = torch.where(is_subject_minimum, torch.arange(entry_count, dtype=torch.int32), entry_count)
        entry_indices = self._reduce_by_subject(candidates, entry_count, "amin").gather(1, subject_ids).long()
        mean_distances = self._average_by_subject(distances).gather(1, subject_ids)
        return SubjectRanking(subject_ids, entry_indices, nearest_distances, mean_distances, all_distances)

    def _cache_neighbors(self, entry_indices: Tensor) -> None:
        uncached = entry_indices[~self._is_cached[entry_indices]].unique()
        for chunk in uncached.split(256) if len(uncached) else ():
            rows, distances = torch.arange(len(chunk)), self._get_entry_distances(chunk)
            distances[rows, chunk] = torch.inf
            self._genuine_distances[chunk] = self._average_by_subject(distances)[rows, self.subject_ids[chunk]]
            by_subject = self._reduce_by_subject(distances, torch.inf, "amin")
            by_subject[rows, self.subject_ids[chunk]] = torch.inf
            self._neighbor_distances[chunk], self._neighbor_ids[chunk] = by_subject.topk(self._depth, largest=False)
            self._is_cached[chunk] = True

    def build_result(self, ranking: SubjectRanking, keep_mask: Tensor | None = None) -> SearchResult:
        """Return the result of the searches in a gallery that holds only the subjects in ``keep_mask``."""
        keep_mask = torch.ones(self.subject_count, dtype=torch.bool) if keep_mask is None else keep_mask

        def select_nearest(distances: Tensor, subject_ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
            return distances.where(keep_mask[subject_ids], torch.inf).topk(min(count, self._depth), largest=False)

        distances, ranks = select_nearest(ranking.distances, ranking.subject_ids, COHORT_SIZE + 1)
        entries = ranking.entry_indices.gather(1, ranks[:, :1])[:, 0]
        mean_distances = ranking.mean_distances.gather(1, ranks[:, :1])[:, 0]
        self._cache_neighbors(entries)
        neighbor_distances, _ = select_nearest(
            self._neighbor_distances[entries], self._neighbor_ids[entries], NEIGHBOR_COUNT
        )
        cohort_distances, other_subject_count = distances[:, 1:], int(keep_mask.sum()) - 1
        total_distances = ranking.all_distances.nan_to_num(posinf=0) @ keep_mask.float()
        context = [
            mean_distances.where(self.entry_counts[self.subject_ids[entries]] > 1, torch.nan),
            _compute_finite_mean(cohort_distances[:, :1]),
            _compute_finite_mean(cohort_distances),
            (total_distances - distances[:, 0]) / (other_subject_count or torch.nan),
            _compute_finite_mean(neighbor_distances),
            self._genuine_distances[entries],
        ]
        cohort_sizes = cohort_distances.isfinite().sum(1)
        return SearchResult(torch.arange(len(entries)), entries, distances[:, 0], torch.stack(context, 1), cohort_sizes)


class GalleryIndex:
    """A gallery's entries, indexed for search in the space that ``transform`` maps embeddings to."""

    def __init__(
        self, entries: xr.DataArray, transform: Callable[[Tensor], Tensor], depth: int, device: Device
    ) -> None:
        self.embeddings, self._transform = convert_to_tensor(entries.values), transform
        transformed = transform(self.embeddings)
        index = self._index = DistanceIndex(transformed, device=device)
        subject_ids = encode_subjects(get_column(entries, "subject"))
        self.ranker = SubjectRanker(subject_ids, lambda indices: index.compute_distances(transformed[indices]), depth)

    def iter_rankings(
        self, probes: Tensor, get_exclusion_mask: Exclusion | None = None
    ) -> Iterator[tuple[slice, SubjectRanking]]:
        """Yield slices of the probes, each with its ranking."""
        for start in range(0, len(probes), TILE_SIZE):
            for block_rows, distances in self._index.iter_blocks(self._transform(probes[start : start + TILE_SIZE])):
                rows = slice(start + block_rows.start, start + block_rows.start + len(distances))
                if get_exclusion_mask and (exclusion_mask := get_exclusion_mask(rows)) is not None:
                    distances.masked_fill_(torch.from_numpy(exclusion_mask), torch.inf)
                yield rows, self.ranker.rank_subjects(distances)

    def search(self, probes: Tensor, get_exclusion_mask: Exclusion | None = None) -> SearchResult:
        rankings = self.iter_rankings(probes, get_exclusion_mask)
        result = SearchResult.concat([self.ranker.build_result(ranking) for _, ranking in rankings])
        return result._replace(probe_indices=torch.arange(len(probes)))
