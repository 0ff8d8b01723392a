"""Closed-set evaluation: the outcome of each search, and rank-k, mAP and mINP as reductions of those outcomes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from workbench.core.device import Device
from workbench.core.labels import encode_labels, factorize_labels, get_column, get_unique_labels
from workbench.core.provenance import Provenance, ResultType
from workbench.data.protocols import Protocol, Search
from workbench.retrieval.bootstrap import (
    TALLY_DIMS,
    Floats,
    average_view_pairs,
    compute_interval,
    compute_percent,
    get_cross_view_mask,
    resample_rank1,
)
from workbench.retrieval.caveats import describe_searches, iter_division_caveats
from workbench.retrieval.distances import resolve_distance
from workbench.retrieval.embeddings import validate_embeddings
from workbench.retrieval.protocols import resolve_protocol
from workbench.retrieval.ranking import (
    MAX_VIEW_COUNT,
    SearchTable,
    count_views,
    prepare_searches,
    rank_search,
    rank_search_by,
)

MAX_RANK = 20
VIEW_PAIR_DIMS = TALLY_DIMS[1:]


def _prepare(
    embeddings: xr.DataArray, gallery: xr.DataArray | None, protocol_name: str | None
) -> tuple[list[Search], Protocol]:
    if not isinstance(embeddings, xr.DataArray):
        validate_embeddings(embeddings)
    protocol = resolve_protocol(embeddings, protocol_name)
    return prepare_searches(embeddings, gallery, protocol), protocol


def _describe_tables(
    searches: Sequence[Search], tables: Sequence[SearchTable], protocol: Protocol, divided: xr.DataArray | None
) -> Provenance:
    """Return the provenance of the searches, with caveats for the probes and views that could not be scored.

    ``divided`` holds the embeddings that the protocol divided into ``searches``, if it did.
    """
    has_mate = np.concatenate([table.mate_rank.any(1) for table in tables])
    caveats = []
    if not has_mate.all():
        treatment = "count as errors" if protocol.by_view else "are not scored"
        caveats.append(f"{(~has_mate).sum():,} of {len(has_mate):,} probes have no mate in the gallery and {treatment}")
    for search, table in zip(searches, tables, strict=True):
        if views := set(protocol.get_views(search.gallery).tolist()) - set(table.gallery_views):
            caveats.append(f"gallery views that hold one subject are not searched: {', '.join(sorted(views))}")
    if divided is not None:
        caveats += iter_division_caveats(divided, searches, protocol)
    return describe_searches(searches, protocol).with_caveats(*caveats)


def evaluate_probes(
    embeddings: xr.DataArray,
    *,
    gallery: xr.DataArray | None = None,
    protocol: str | None = None,
    distance_metric: str = "euclidean",
    device: Device = None,
) -> xr.Dataset:
    """List the outcome of every search that ``wb.evaluate`` scores.

    A protocol that searches view by view has one search for each probe and gallery view, identical views included.

    Parameters
    ----------
    embeddings, gallery, protocol, distance_metric, device
        As for ``wb.evaluate``.

    Returns
    -------
    A Dataset over ``search``. Its coordinates are the ``probe``'s name and labels, the ``gallery_view`` and, where the
    protocol has several probe and gallery pairs, the ``pair``. Its variables are:

    ``mate_rank``, ``entry_rank``
        The rank of the nearest mate among subjects and among entries, from 1. They are 0 without a mate.
    ``has_mate``, ``is_correct``
        Whether the gallery holds the probe's subject, and whether it is strictly the nearest.
    ``nearest``, ``entry``, ``distance``
        The nearest entry's subject, name and distance.
    ``distance_margin``
        The nearest impostor's distance minus the nearest mate's: positive if correct, and NaN without a mate.

    Examples
    --------
    >>> features = wb.embeddings([[0], [1], [5], [2]], subject=["a", "a", "b", "b"], take=[1, 2, 1, 2])
    >>> searches = wb.evaluate_probes(features)
    >>> searches["probe"].values.tolist(), searches["nearest"].values.tolist(), searches["mate_rank"].values.tolist()
    (['a/2', 'b/2'], ['a', 'a'], [1, 2])
    """
    distance = resolve_distance(distance_metric)
    searches, resolved_protocol = _prepare(embeddings, gallery, protocol)
    tables = [rank_search(search, resolved_protocol, distance, device) for search in searches]
    parts = [_label_table(search, table) for search, table in zip(searches, tables, strict=True)]
    provenance = _describe_tables(searches, tables, resolved_protocol, embeddings if gallery is None else None)
    return provenance.replace(distance_metric=distance.name).attach(
        xr.concat(parts, "search") if len(parts) > 1 else parts[0], ResultType.SEARCHES
    )


def _label_table(search: Search, table: SearchTable) -> xr.Dataset:
    has_mate = table.mate_rank > 0
    variables = {
        "mate_rank": table.mate_rank,
        "entry_rank": table.entry_rank,
        "has_mate": has_mate,
        "is_correct": table.mate_rank == 1,
        "nearest": get_column(search.gallery, "subject")[table.nearest_index],
        "entry": get_column(search.gallery, "sequence")[table.nearest_index],
        "distance": np.minimum(table.mate_distance, table.impostor_distance),
        "distance_margin": table.impostor_distance - np.where(has_mate, table.mate_distance, np.nan),
    }
    labels = {
        "probe" if name == "sequence" else name: variable.values.repeat(len(table.gallery_views))
        for name, variable in search.probes.coords.variables.items()
        if variable.dims == ("sequence",) and name != "provenance"
    }
    labels["gallery_view"] = np.tile(table.gallery_views, len(search.probes))
    if search.name:
        labels["pair"] = np.full(has_mate.size, search.name)
    return xr.Dataset(
        {name: ("search", column.ravel()) for name, column in variables.items()},
        {name: ("search", column) for name, column in labels.items()},
    )


class _Tally:
    """Counts of searches over ``TALLY_DIMS``. Columns are the searches of all tables, flattened."""

    def __init__(
        self, searches: Sequence[Search], tables: Sequence[SearchTable], *, by_view: bool, by_condition: bool
    ) -> None:
        self._tables = tables
        subjects, conditions, probe_views = [], [], []
        for name, probes, _ in searches:
            subjects.append(get_column(probes, "subject"))
            is_own_condition = by_condition and not name
            conditions.append(get_column(probes, "condition") if is_own_condition else np.full(len(probes), name))
            probe_views.append(get_column(probes, "view") if by_view else np.full(len(probes), ""))
        subject_codes, subject_labels = factorize_labels(np.concatenate(subjects))
        view_codes, view_labels = factorize_labels(np.concatenate(probe_views))
        condition_labels = [search.name for search in searches if search.name] or sorted(
            get_unique_labels(np.concatenate(conditions)), key=lambda condition: condition.lower() != "nm"
        )
        gallery_views = get_unique_labels([view for table in tables for view in table.gallery_views])
        self.axes = dict(zip(TALLY_DIMS, (subject_labels, condition_labels, view_labels, gallery_views), strict=True))
        self._shape = tuple(map(len, self.axes.values()))
        self.pair_mask = get_cross_view_mask(view_labels, gallery_views)

        condition_codes = encode_labels(np.concatenate(conditions), condition_labels)
        probe_bins = np.ravel_multi_index((subject_codes, condition_codes, view_codes), self._shape[:-1])
        boundaries = np.cumsum([len(search.probes) for search in searches])[:-1]
        self._bins = np.concatenate(
            [
                (
                    bins[:, None] * len(gallery_views) + encode_labels(np.array(table.gallery_views), gallery_views)
                ).ravel()
                for bins, table in zip(np.split(probe_bins, boundaries), tables, strict=True)
            ]
        )
        self._view_pair_bins = self._bins % np.prod(self._shape[1:])

    def get_column(self, name: str) -> NDArray[Any]:
        return np.concatenate([getattr(table, name).ravel() for table in self._tables])

    def count_by_subject(self, mask: NDArray[np.bool_]) -> NDArray[np.int32]:
        return np.bincount(self._bins[mask], minlength=np.prod(self._shape)).reshape(self._shape).astype(np.int32)

    def sum_by_view_pair(self, values: NDArray[Any]) -> NDArray[Any]:
        return np.bincount(self._view_pair_bins, values, np.prod(self._shape[1:])).reshape(self._shape[1:])

    def count_within_ranks(self, ranks: NDArray[Any]) -> NDArray[np.int64]:
        """Count the searches whose rank is from 1 to r, over (r, condition, probe_view, gallery_view)."""
        size, is_counted = np.prod(self._shape[1:]), (ranks > 0) & (ranks <= MAX_RANK)
        bins = (ranks[is_counted] - 1) * size + self._view_pair_bins[is_counted]
        return np.bincount(bins, minlength=MAX_RANK * size).reshape(MAX_RANK, *self._shape[1:]).cumsum(0)


def _reduce_tables(searches: Sequence[Search], tables: Sequence[SearchTable], protocol: Protocol) -> dict[str, Any]:
    """Return the variables and coordinates of the scores, as ``xr.Dataset`` takes them."""
    tally = _Tally(searches, tables, by_view=protocol.by_view, by_condition=protocol.by_condition)
    entry_ranks, mate_ranks = tally.get_column("entry_rank"), tally.get_column("mate_rank")
    has_mate = mate_ranks > 0
    correct_counts = tally.count_by_subject(mate_ranks == 1)
    scored_counts = tally.count_by_subject(has_mate | protocol.by_view)
    search_counts, mated_counts = (
        tally.sum_by_view_pair(mask).astype(np.int32) for mask in (has_mate | True, has_mate)
    )
    rank1 = compute_percent(correct_counts.sum(0), scored_counts.sum(0))
    cmc, cmc_by_subject = (
        average_view_pairs(compute_percent(tally.count_within_ranks(ranks), scored_counts.sum(0)), tally.pair_mask).T
        for ranks in (entry_ranks, mate_ranks)
    )
    summaries = {"mean_rank1": cmc[:, 0], **{f"rank{rank}": cmc[:, rank - 1] for rank in (5, 10, 20)}}
    if protocol.by_view:
        same_view_mask = np.equal.outer(tally.axes["probe_view"], tally.axes["gallery_view"])
        mated_rank1 = compute_percent(correct_counts.sum(0), mated_counts)
        summaries["same_view"] = average_view_pairs(rank1, same_view_mask)
        summaries["mean_rank1_enrolled"] = average_view_pairs(mated_rank1, tally.pair_mask)
    else:
        for name, column in (("mAP", "average_precision"), ("mINP", "inverse_negative_penalty")):
            totals = tally.sum_by_view_pair(np.nan_to_num(tally.get_column(column)))
            summaries[name] = compute_percent(totals, mated_counts)[:, 0, 0]
    interval = compute_interval(resample_rank1(correct_counts, scored_counts, tally.pair_mask))

    def make_variable(values: Floats, *dims: str) -> tuple[tuple[str, ...], Floats]:
        has_conditions = protocol.by_condition or searches[0].name
        return (("condition", *dims), values) if has_conditions else (dims, values[0])

    return {
        "rank1": (VIEW_PAIR_DIMS, rank1),
        **{name: make_variable(values) for name, values in summaries.items()},
        "interval": make_variable(interval, "bound"),
        "cmc": make_variable(cmc, "rank"),
        "cmc_by_subject": make_variable(cmc_by_subject, "rank"),
        "probes": (VIEW_PAIR_DIMS, search_counts),
        "enrolled_probes": (VIEW_PAIR_DIMS, mated_counts),
        "subject_hits": (TALLY_DIMS, correct_counts),
        "subject_probes": (TALLY_DIMS, scored_counts),
        **{dim: (dim, np.array(labels)) for dim, labels in tally.axes.items()},
        "rank": ("rank", np.arange(1, MAX_RANK + 1)),
        "bound": ("bound", np.array(["low", "high"])),
    }


def _compute_cross_view(search: Search, table: SearchTable) -> float:
    """Return mean rank-1 over the pairs of different views, for the searches that have a mate."""
    if not table.gallery_views:
        return np.nan
    tally = _Tally([search], [table], by_view=True, by_condition=False)
    ranks = tally.get_column("mate_rank")
    rank1 = compute_percent(tally.sum_by_view_pair(ranks == 1), tally.sum_by_view_pair(ranks > 0))
    return average_view_pairs(rank1, np.not_equal.outer(tally.axes["probe_view"], table.gallery_views)).item()


def evaluate(
    embeddings: xr.DataArray,
    *,
    gallery: xr.DataArray | None = None,
    protocol: str | None = None,
    distance_metric: str = "euclidean",
    device: Device = None,
) -> xr.Dataset:
    """Score embeddings under their data set's protocol. Scores are percentages.

    A probe never matches a copy of itself, and a tie with another subject counts as an error.

    Parameters
    ----------
    embeddings
        The sequences that the protocol divides into probes and a gallery, or the probes if ``gallery`` is given.
    gallery
        The enrolled embeddings, of two or more subjects.
    protocol
        ``"casia-a"``, ``"casia-b"``, ``"oumvlp"``, ``"gait3d"``, ``"grew"`` or ``"general"``. The default is the
        data set's own.
    distance_metric
        ``"euclidean"`` or ``"cosine"``, computed for each part and averaged over the parts.
    device
        The device that computes the distances. The default is the fastest available.

    Returns
    -------
    A Dataset whose ``warning`` attribute, if present, lists its caveats. Its variables are:

    ``mean_rank1``, ``interval``
        The data set's headline, and its 95% interval, bootstrapped over subjects.
    ``rank1``, ``probes``, ``enrolled_probes``
        Rank-1, the searches, and the searches with a mate, over (condition, probe_view, gallery_view).
    ``cmc``, ``rank5``, ``rank10``, ``rank20``
        The match rate within each rank from 1 to 20, where ranks count gallery entries, as in OpenGait.
    ``cmc_by_subject``
        The same, where ranks count subjects.
    ``probe_count``, ``gallery_subject_count``
        The size of the test.
    ``same_view``, ``mean_rank1_enrolled``
        For protocols that search by view: rank-1 on identical views, and without the searches that have no mate.
    ``mAP``, ``mINP``
        For protocols that pool the views.
    ``cross_view``
        For ``"general"`` with several views: rank-1 if each other view were searched alone.

    Examples
    --------
    >>> features = wb.embeddings([[0], [1], [5], [2]], subject=["a", "a", "b", "b"], take=[1, 2, 1, 2])
    >>> scores = wb.evaluate(features)
    >>> scores["mean_rank1"].item(), scores["probe_count"].item()
    (50.0, 2)
    """
    distance = resolve_distance(distance_metric)
    searches, resolved_protocol = _prepare(embeddings, gallery, protocol)
    first, extra_variables = searches[0], {}
    is_pooled = resolved_protocol.reports_cross_view and len(searches) == 1
    if is_pooled and 1 < count_views(first.probes, first.gallery) <= MAX_VIEW_COUNT:
        groupings = [resolved_protocol.get_views(first.gallery), get_column(first.gallery, "view")]
        *tables, table_by_view = rank_search_by(first, resolved_protocol, distance, device, groupings)
        extra_variables["cross_view"] = _compute_cross_view(first, table_by_view)
    else:
        tables = [rank_search(search, resolved_protocol, distance, device) for search in searches]
    gallery_subjects = {subject for search in searches for subject in get_column(search.gallery, "subject").tolist()}
    extra_variables["probe_count"] = sum(len(search.probes) for search in searches)
    extra_variables["gallery_subject_count"] = len(gallery_subjects - {""})
    provenance = _describe_tables(searches, tables, resolved_protocol, embeddings if gallery is None else None)
    provenance = provenance.replace(distance_metric=distance.name, result_type=ResultType.SCORES)
    # This equals provenance.attach(...), without the time that xarray takes to align the variables again.
    return xr.Dataset(
        _reduce_tables(searches, tables, resolved_protocol) | extra_variables,
        {"provenance": np.array(provenance.json, object)},
        provenance.replace_attrs({}),
    )
