"""The per-search table, of which every closed-set score is a reduction.

A search is one probe against one gallery, or against one view of it. A mate is an entry of the probe's subject, and
every other entry is an impostor. An impostor at the same distance as the nearest mate outranks it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray

from workbench.core.device import Device
from workbench.core.errors import WorkbenchError, format_items
from workbench.core.labels import factorize_labels, get_column, get_nonempty_labels, is_generated_name
from workbench.core.progress import create_progress_bar
from workbench.data.protocols import Protocol, Search
from workbench.retrieval.bootstrap import Floats
from workbench.retrieval.distances import Distance, DistanceIndex
from workbench.retrieval.embeddings import list_datasets, validate_embeddings, validate_pair

# Scores by view take memory in proportion to the square of the view count.
MAX_VIEW_COUNT = 64
Integers = NDArray[np.integer[Any]]


class SearchTable(NamedTuple):
    """The outcome of each search, as (probe, gallery view) arrays. Ranks start at 1, and are 0 without a mate."""

    gallery_views: list[str]  # those that hold two or more subjects; [""] where views are pooled
    mate_rank: Integers  # among subjects
    entry_rank: Integers  # among entries
    nearest_index: Integers
    mate_distance: Floats  # infinite without a mate
    impostor_distance: Floats
    average_precision: Floats  # NaN without a mate, and in searches by view
    inverse_negative_penalty: Floats


def prepare_searches(embeddings: xr.DataArray, gallery: xr.DataArray | None, protocol: Protocol) -> list[Search]:
    """Return the protocol's searches, or the one search of ``embeddings`` against ``gallery``."""
    if gallery is None:
        searches = list(protocol.iter_searches(validate_embeddings(embeddings)))
    else:
        probes, gallery = validate_pair(embeddings, gallery)
        _validate_same_population(probes, gallery)
        is_labelled = get_column(probes, "subject") != ""
        searches = [Search("", probes if is_labelled.all() else probes[is_labelled], protocol.sort_gallery(gallery))]
    for _, probes, entries in searches:
        probe_ids, gallery_ids = get_column(probes, "subject"), get_column(entries, "subject")
        if set(probe_ids.tolist()).isdisjoint(gallery_ids.tolist()):
            raise WorkbenchError(
                f"No probe's subject ({format_items(get_nonempty_labels(probe_ids), 4)}) is in the gallery "
                f"({format_items(get_nonempty_labels(gallery_ids), 4)}), so there is nothing to score. "
                "Check the labels; to identify unlabelled walks, use wb.Gallery."
            )
        if protocol.by_view and (view_count := count_views(probes, entries)) > MAX_VIEW_COUNT:
            raise WorkbenchError(
                f"The {protocol.name} protocol scores each pair of views, and these embeddings have {view_count:,} "
                f"views (maximum {MAX_VIEW_COUNT}). Round the view labels, or pass protocol='general'."
            )
    return searches


def count_views(probes: xr.DataArray, gallery: xr.DataArray) -> int:
    return len({*get_column(probes, "view").tolist(), *get_column(gallery, "view").tolist()})


def _validate_same_population(probes: xr.DataArray, gallery: xr.DataArray) -> None:
    names = [list_datasets(side) for side in (probes, gallery)]
    is_named = all(side and not any(map(is_generated_name, side)) for side in names)
    if is_named and set(names[0]).isdisjoint(names[1]):
        raise WorkbenchError(
            f"The probes are from dataset {format_items(map(repr, names[0]))} and the gallery is from "
            f"{format_items(map(repr, names[1]))}, so equal subject names are different people. If they are the same "
            f"people, call gallery.assign_coords(dataset={names[0][0]!r})."
        )


class _GalleryView:
    """The entries that one search ranks, sorted by subject."""

    def __init__(self, entry_indices: Integers, subject_codes: Integers, code_count: int) -> None:
        self.entry_indices = entry_indices[np.argsort(subject_codes[entry_indices], kind="stable")]
        first = self.entry_indices[0]
        is_contiguous = np.array_equal(self.entry_indices, np.arange(first, first + len(entry_indices)))
        self.columns = slice(first, first + len(entry_indices)) if is_contiguous else self.entry_indices
        codes = subject_codes[self.entry_indices]
        self.subject_starts = np.flatnonzero(np.diff(codes, prepend=-1))
        self._counts = np.bincount(codes, minlength=code_count)
        self._starts = np.minimum(self._counts.cumsum() - self._counts, len(codes) - 1)

    def rank(self, distances: Floats, probe_codes: Integers, *, with_precision: bool) -> list[NDArray[Any]]:
        """Return the array columns of ``SearchTable`` for (probe, entry) distances, which are left unchanged."""
        impostors, rows, counts = distances[:, self.columns], np.arange(len(distances)), self._counts[probe_codes]
        # A probe's mates are adjacent columns. Padding repeats its last mate, or is any column if it has none.
        offsets = np.arange(counts.max(initial=1))
        mate_columns = self._starts[probe_codes, None] + np.minimum(offsets, np.maximum(counts - 1, 0)[:, None])
        gathered = impostors[rows[:, None], mate_columns]
        mates = np.where(offsets < counts[:, None], gathered, np.inf)
        impostors[rows[:, None], mate_columns] = np.where(counts[:, None] > 0, np.inf, gathered)

        mate_column, impostor_column = mate_columns[rows, mates.argmin(1)], impostors.argmin(1)
        mate_distance, impostor_distance = mates.min(1), impostors[rows, impostor_column]
        is_correct, has_mate = mate_distance < impostor_distance, np.isfinite(mate_distance)
        entry_rank, mate_rank = has_mate.astype(np.int32), has_mate.astype(np.int32)
        if len(errors := np.flatnonzero(has_mate & ~is_correct)):
            outranks = impostors[errors] <= mate_distance[errors, None]
            entry_rank[errors] += outranks.sum(1, dtype=np.int32)
            if len(self.subject_starts) < len(self.entry_indices):
                outranks = np.logical_or.reduceat(outranks, self.subject_starts, axis=1)
            mate_rank[errors] += outranks.sum(1, dtype=np.int32)
        precision = _compute_precision(mates, impostors) if with_precision else np.full((2, len(rows)), np.nan, "f4")
        impostors[rows[:, None], mate_columns] = gathered
        nearest_index = self.entry_indices[np.where(is_correct, mate_column, impostor_column)]
        return [mate_rank, entry_rank, nearest_index, mate_distance, impostor_distance, *precision]


def _compute_precision(mate_distances: Floats, impostor_distances: Floats) -> Floats:
    """Return average precision and inverse negative penalty as (2, probe), NaN for a probe without a mate."""
    mates = torch.from_numpy(np.ascontiguousarray(np.sort(mate_distances, axis=1)))
    counts = mates.isfinite().sum(1, keepdim=True)
    # Counting the impostors ahead of each mate avoids sorting the gallery.
    slots = torch.searchsorted(mates, torch.from_numpy(impostor_distances).contiguous())
    slot_counts = torch.zeros(len(mates), mates.shape[1] + 1).scatter_add_(1, slots, torch.ones(1).expand(slots.shape))
    order = torch.arange(1, mates.shape[1] + 1)
    precision = order / (order + slot_counts.cumsum(1)[:, :-1]) * (order <= counts)
    last = precision.gather(1, (counts - 1).clamp(min=0))
    return torch.cat([precision.sum(1, keepdim=True) / counts, last], dim=1).where(counts > 0, torch.nan).T.numpy()


def _encode_subjects(search: Search) -> tuple[Integers, Integers, int]:
    """Return the probes' and entries' subject codes, and the code count. Each unlabelled entry is its own subject."""
    subjects = np.concatenate([get_column(side, "subject") for side in (search.probes, search.gallery)])
    names, codes = np.unique(subjects, return_inverse=True)
    distractors = np.flatnonzero(subjects == "")
    codes[distractors] = len(names) + np.arange(len(distractors))
    return codes[: len(search.probes)], codes[len(search.probes) :], len(names) + len(distractors)


def rank_search(search: Search, protocol: Protocol, distance: Distance, device: Device) -> SearchTable:
    """Rank every probe's mates under the protocol."""
    return rank_search_by(search, protocol, distance, device, [protocol.get_views(search.gallery)])[0]


def rank_search_by(
    search: Search, protocol: Protocol, distance: Distance, device: Device, groupings: Sequence[NDArray[np.str_]]
) -> list[SearchTable]:
    """Return a table for each assignment of views to the entries, computing the distances once."""
    probe_codes, gallery_codes, code_count = _encode_subjects(search)
    tables, jobs = [], []
    for grouping in groupings:
        view_codes, labels = factorize_labels(grouping)
        views = {
            label: _GalleryView(np.flatnonzero(view_codes == code), gallery_codes, code_count)
            for code, label in enumerate(labels)
        }
        # A gallery of one subject cannot give a wrong answer.
        views = {label: view for label, view in views.items() if len(view.subject_starts) > 1}
        shape, dtypes = (len(probe_codes), len(views)), ("i4", "i4", "i4", "f4", "f4", "f4", "f4")
        tables.append(SearchTable(list(views), *(np.empty(shape, dtype) for dtype in dtypes)))
        with_precision = not protocol.by_view and labels == [""]
        jobs += [(view, tables[-1], index, with_precision) for index, view in enumerate(views.values())]
    if not tables[0].gallery_views:
        subjects = format_items(get_nonempty_labels(get_column(search.gallery, "subject")))
        raise WorkbenchError(
            f"Each gallery that is searched holds one subject ({subjects}), so every search would be correct. "
            "Enrol two or more subjects; to accept or reject probes of one person, use wb.Gallery."
        )

    get_exclusion_mask = protocol.make_exclusion(search.probes, search.gallery)
    with create_progress_bar("Searching", len(probe_codes), "probes") as bar:
        for rows, block in DistanceIndex(search.gallery.values, distance, device).iter_blocks(search.probes.values):
            distances = block.numpy()
            if (exclusion_mask := get_exclusion_mask(rows)) is not None:
                distances[exclusion_mask] = np.inf
            for view, table, index, with_precision in jobs:
                columns = view.rank(distances, probe_codes[rows], with_precision=with_precision)
                for destination, column in zip(table[1:], columns, strict=True):
                    destination[rows, index] = column
            bar.update(len(distances))
    if not tables[0].mate_rank.any():
        raise WorkbenchError(
            "No probe has a mate left in the gallery, because a probe may not match a copy of itself"
            + (
                " or an entry from its own camera"
                if protocol.other_cameras and "camera" in search.probes.coords
                else ""
            )
            + ". Enrol other sequences of the probes' subjects."
        )
    return tables
