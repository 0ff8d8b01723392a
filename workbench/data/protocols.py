"""Evaluation protocols: which sequences are probes, which are enrolled, and which matches are excluded."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from workbench.core.errors import WorkbenchError, format_items
from workbench.core.labels import factorize_labels, get_column, get_unique_labels
from workbench.core.provenance import list_records

Mask = NDArray[np.bool_]
Roles = tuple[Mask, Mask]  # probes, gallery
RoleFunction = Callable[[xr.DataArray], Roles]
Exclusion = Callable[[slice], Mask | None]


class Search(NamedTuple):
    """One probe set and its gallery. The gallery is sorted by view, if searched by view, and then by subject."""

    name: str
    probes: xr.DataArray
    gallery: xr.DataArray


@dataclass(frozen=True)
class Protocol:
    """The rules under which a data set is scored.

    Parameters
    ----------
    name
        The value of ``protocol=``.
    roles
        A function from embeddings to two row masks: the probes and the gallery.
    needs
        The labels that ``roles`` requires, for error messages.
    by_view
        Search each gallery view alone. A probe with no mate in that view counts as an error.
    by_condition
        Score each probe condition separately.
    other_cameras
        Exclude mates from the probe's own camera, where cameras are labelled.
    note
        A caveat for every result.
    pairs
        Named role functions, for a protocol with several probe and gallery pairs. Each restricts the rows that
        ``roles`` selects, and is scored as one condition.
    reports_cross_view
        For a pooled protocol, also compute the score that searching by view would give.

    Examples
    --------
    >>> from workbench.data.protocols import Protocol, select_by_take
    >>> protocol = Protocol("first-take", select_by_take(probe_takes=[2], gallery_takes=[1]), "takes 1 and 2")
    >>> features = wb.embeddings([[0], [1], [5], [6]], subject=["a", "a", "b", "b"], take=[1, 2, 1, 2])
    >>> [search.probes["sequence"].values.tolist() for search in protocol.iter_searches(features)]
    [['a/2', 'b/2']]
    """

    name: str
    roles: RoleFunction
    needs: str
    by_view: bool = False
    by_condition: bool = False
    other_cameras: bool = False
    note: str = ""
    pairs: Mapping[str, RoleFunction] = field(default_factory=dict, hash=False)
    reports_cross_view: bool = False

    def can_score(self, labelled: xr.DataArray | xr.Dataset) -> bool:
        """Return whether embeddings, or a ``Walks.index``, have a probe with a mate among two or more subjects."""
        if isinstance(labelled, xr.Dataset):
            labelled = labelled["frames"].assign_coords(labelled.data_vars)
        probe_ids, gallery_ids = (set(get_column(labelled, "subject")[mask].tolist()) for mask in self.roles(labelled))
        return len(gallery_ids) > 1 and not gallery_ids.isdisjoint(probe_ids - {""})

    def iter_searches(self, embeddings: xr.DataArray) -> Iterator[Search]:
        """Yield each probe and gallery pair. A named pair that these embeddings lack is skipped."""
        probe_mask, gallery_mask = self.roles(embeddings)
        probe_mask = probe_mask & (get_column(embeddings, "subject") != "")
        masks = {name: select(embeddings) for name, select in self.pairs.items()} or {"": (probe_mask, gallery_mask)}
        masks = {name: (probes & probe_mask, gallery & gallery_mask) for name, (probes, gallery) in masks.items()}
        masks = {name: pair for name, pair in masks.items() if pair[0].any() and pair[1].any()}
        if not masks:
            labels = "; ".join(
                f"{name}s {format_items(get_unique_labels(get_column(embeddings, name)))}"
                for name in ("condition", "take")
            )
            raise WorkbenchError(
                f"The {self.name} protocol found no {'gallery' if not gallery_mask.any() else 'probes'}. It needs "
                f"{self.needs}; these have {labels}. Pass another protocol=, or call "
                "wb.evaluate(probes, gallery=enrolled)."
            )
        for name, (probes, gallery) in masks.items():
            yield Search(name, embeddings[np.flatnonzero(probes)], self.sort_gallery(embeddings, gallery))

    def sort_gallery(self, embeddings: xr.DataArray, mask: Mask | None = None) -> xr.DataArray:
        """Return the rows in ``mask``, in the order that ``Search`` specifies."""
        rows = np.arange(len(embeddings)) if mask is None else np.flatnonzero(mask)
        view_codes, _ = factorize_labels(self.get_views(embeddings)[rows])
        return embeddings[rows[np.lexsort((get_column(embeddings, "subject")[rows], view_codes))]]

    def get_views(self, embeddings: xr.DataArray) -> NDArray[np.str_]:
        """Return each row's view, or empty strings if the protocol pools the views."""
        return get_column(embeddings, "view") if self.by_view else np.full(len(embeddings), "")

    def make_exclusion(self, probes: xr.DataArray, gallery: xr.DataArray) -> Exclusion:
        """Return a function from a slice of the probes to a (probe, entry) mask of excluded pairs, or to None.

        Every protocol excludes copies of the probe. ``other_cameras`` also excludes mates from its camera.
        """
        rules: list[tuple[str, ...]] = [("source_digest",), ("digest",)]
        if len({record.preparation for side in (probes, gallery) for record in list_records(side)} - {""}) > 1:
            rules.append(("dataset", "sequence", "take"))  # one sequence prepared in two ways has two digests
        if self.other_cameras:
            rules.append(("subject", "camera"))
        keys: list[tuple[NDArray[np.intp], NDArray[np.intp]]] = []
        for labels in rules:
            probe_keys, gallery_keys = encode_shared_labels(probes, gallery, labels)
            is_repeated = any(
                np.array_equal(probe_keys, key[0]) and np.array_equal(gallery_keys, key[1]) for key in keys
            )
            if (probe_keys >= 0).any() and not is_repeated:
                keys.append((probe_keys, gallery_keys))

        def get_mask(rows: slice) -> Mask | None:
            masks = [probe_keys[rows, None] == gallery_keys for probe_keys, gallery_keys in keys]
            return reduce(np.logical_or, masks) if masks else None

        return get_mask


def encode_shared_labels(
    probes: xr.DataArray, gallery: xr.DataArray, labels: Sequence[str]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return integer keys that are equal where a probe and an entry agree on all ``labels``.

    A probe's key is -1 if no entry agrees with it, or if one of its labels is empty or absent.
    """
    probe_count = len(probes)
    keys = np.zeros(probe_count + len(gallery), np.intp)
    if not all(label in side.coords for label in labels for side in (probes, gallery)):
        return keys[:probe_count] - 1, keys[probe_count:]
    is_labelled = np.ones(probe_count, bool)
    for label in labels:
        column = np.concatenate([get_column(probes, label), get_column(gallery, label)])
        values, codes = np.unique(column, return_inverse=True)
        keys = pd.factorize(keys * len(values) + codes)[0]
        if column.dtype.kind == "U":
            is_labelled &= column[:probe_count] != ""
    probe_keys, gallery_keys = keys[:probe_count], keys[probe_count:]
    return np.where(is_labelled & np.isin(probe_keys, gallery_keys), probe_keys, -1), gallery_keys


def get_take_numbers(embeddings: xr.DataArray) -> NDArray[np.int64]:
    """Return each take as an integer, or -1. A suffix such as ``.2`` numbers the walks within one video."""
    takes, codes = np.unique(get_column(embeddings, "take"), return_inverse=True)
    numbers = [take.partition(".")[0] for take in takes.tolist()]
    return np.array([int(number) if number.isdecimal() else -1 for number in numbers])[codes]


def select_by_take(probe_takes: Sequence[int], gallery_takes: Sequence[int]) -> RoleFunction:
    """Return a role function that selects probes and gallery by take number."""

    def select(embeddings: xr.DataArray) -> Roles:
        takes = get_take_numbers(embeddings)
        return np.isin(takes, probe_takes), np.isin(takes, gallery_takes)

    return select


def match_roles(embeddings: xr.DataArray, *roles: str) -> Mask:
    """Return a mask of the rows whose ``role`` label is one of ``roles``."""
    return np.isin(np.strings.lower(get_column(embeddings, "role")), roles)


def select_by_role(embeddings: xr.DataArray) -> Roles:
    """Select probes and gallery by their ``role`` labels."""
    return match_roles(embeddings, "probe", "query"), match_roles(embeddings, "gallery")


def select_earlier_half(embeddings: xr.DataArray) -> Mask:
    """Return a mask of each subject's earlier recordings, in the natural order of their labels.

    A recording is one video, or else one condition and take with all its views. The sequences of a subject's only
    recording are divided individually.
    """
    subjects = np.unique(get_column(embeddings, "subject"), return_inverse=True)[1]
    conditions, takes, views = (
        factorize_labels(get_column(embeddings, name))[0] for name in ("condition", "take", "view")
    )
    recordings = conditions * (takes.max() + 1) + takes
    videos = get_column(embeddings, "video")
    if (videos != "").any():  # the walks of one video take the code of its first walk
        recordings = np.where(
            videos != "", pd.Series(recordings).groupby([subjects, videos]).transform("min"), recordings
        )
    indices, counts = _rank_within_subjects(subjects, recordings)
    if (is_single := counts == 1).any():
        # Where labels are equal, the names number the sequences in the order in which they were first given.
        names = factorize_labels(get_column(embeddings, "sequence")[is_single])[0]
        keys = np.stack([takes[is_single], views[is_single], names])
        sequences = np.unique(keys, axis=1, return_inverse=True)[1]
        indices[is_single], counts[is_single] = _rank_within_subjects(subjects[is_single], sequences)
    return indices < (counts + 1) // 2


def _rank_within_subjects(subjects: NDArray[Any], codes: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the dense rank of each code within its subject, and the subject's number of distinct codes."""
    code_count = codes.max() + 1
    keys, key_indices = np.unique(subjects * code_count + codes, return_inverse=True)
    counts = np.bincount(keys // code_count)
    return key_indices - (counts.cumsum() - counts)[subjects], counts[subjects]


def select_general(embeddings: xr.DataArray) -> Roles:
    """Select by ``role`` where it is labelled, and otherwise enrol each subject's earlier half."""
    probes, gallery = select_by_role(embeddings)
    if probes.any():
        return probes, gallery if gallery.any() else ~probes & ~match_roles(embeddings, "train")
    if gallery.any() and not gallery.all():
        return ~gallery & ~match_roles(embeddings, "train"), gallery
    gallery = select_earlier_half(embeddings)
    return ~gallery, gallery


GENERAL = Protocol(
    "general", select_general, "two or more walks of some subject", other_cameras=True, reports_cross_view=True
)
