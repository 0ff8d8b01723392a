"""What a reader of scores must know about the probes and the gallery."""

from collections.abc import Iterator, Sequence

import numpy as np
import xarray as xr

from workbench.core.errors import format_items
from workbench.core.labels import LABELS, get_column
from workbench.core.levels import Level
from workbench.core.provenance import Provenance
from workbench.data.datasets import LAYOUTS
from workbench.data.protocols import Protocol, Search, encode_shared_labels
from workbench.retrieval.embeddings import describe_pair, list_datasets

# Copies of a published test set differ by a few unreadable sequences.
TEST_SET_TOLERANCE = 0.01


def describe_searches(searches: Sequence[Search], protocol: Protocol) -> Provenance:
    """Return the provenance of scores that are computed from ``searches``."""
    provenance = Provenance.merge(describe_pair(search.probes, search.gallery) for search in searches)
    training_subjects = {
        subject
        for _, probes, _ in searches
        for subject in get_column(probes, "subject")[get_column(probes, "seen").astype(bool)].tolist()
    }
    caveats = [protocol.note]
    if training_subjects:
        caveats.append(
            f"includes training subjects: the model trained on {len(training_subjects)} of them, "
            "so the score is too high"
        )
    for search in searches:
        caveats += _iter_caveats(search, protocol, provenance)
    return provenance.with_caveats(*caveats).replace(
        protocol=protocol.name,
        training_subjects=len(training_subjects),
        test_set=provenance.dataset if _is_published_test_set(searches, protocol, provenance.dataset) else "",
    )


def _iter_caveats(search: Search, protocol: Protocol, provenance: Provenance) -> Iterator[str]:
    _, probes, gallery = search

    def count_probes_sharing(*labels: str) -> int:
        return int((encode_shared_labels(probes, gallery, labels)[0] >= 0).sum())

    is_imported = provenance.level == Level.IMPORTED or provenance.origin == "imported"
    if is_imported and (get_column(probes, "split") == "train").any():
        yield "includes the data set's training subjects, on which an imported model has probably trained"
    probe_datasets, gallery_datasets = list_datasets(probes), list_datasets(gallery)
    if probe_datasets and gallery_datasets and set(probe_datasets).isdisjoint(gallery_datasets):
        yield "probes and gallery are from different data sets, and subjects are matched by name"
    elif len(datasets := sorted({*probe_datasets, *gallery_datasets})) > 1:
        yield f"joins the data sets {format_items(datasets)}, whose subjects are different people"
    if count := count_probes_sharing("subject", "video"):
        yield f"{count:,} of {len(probes):,} probes share a video with their gallery entries, so the score is too high"
    view_count = len({*get_column(probes, "view").tolist(), *get_column(gallery, "view").tolist()})
    if protocol.by_view and view_count == 1:
        yield "there is one view, so same-view matches count"
    if protocol.reports_cross_view and view_count > 1 and count_probes_sharing("subject", "view"):
        yield "same-view matches count"


def iter_division_caveats(embeddings: xr.DataArray, searches: Sequence[Search], protocol: Protocol) -> Iterator[str]:
    """Yield caveats on how the protocol divided ``embeddings`` into ``searches``."""
    if protocol.pairs or "role" in embeddings.coords:  # the roles are stated, and some rows are meant to have none
        return
    _, probes, gallery = searches[0]
    if (unused_count := len(embeddings["sequence"]) - len(probes) - len(gallery)) > 0:
        yield f"{unused_count:,} sequences are neither probes nor gallery entries under the {protocol.name} protocol"
    names = get_column(probes, "sequence").astype(str)
    # make_sequence_names appends "#n" to repeated labels.
    stems = {name.rpartition("#")[0] for name in names[np.strings.find(names, "#") > 0].tolist()}
    if stems and not stems.isdisjoint(get_column(gallery, "sequence").tolist()):
        yield "a subject's sequences have equal labels, so their input order chose the probes"


def _is_published_test_set(searches: Sequence[Search], protocol: Protocol, dataset: str) -> bool:
    """Return whether ``searches`` cover the data set's whole test set, unaltered and under its own protocol."""
    layout = LAYOUTS.get(dataset)
    if layout is None or layout.published is None or layout.protocol_name != protocol.name:
        return False
    sides = [side for search in searches for side in (search.probes, search.gallery)]
    subjects, names = (
        {value for side in sides for value in get_column(side, name).tolist()} for name in ("subject", "sequence")
    )
    counts = [(len(subjects), layout.published.subject_count), (len(names), layout.published.sequence_count)]
    if any(abs(actual - expected) > TEST_SET_TOLERANCE * expected for actual, expected in counts):
        return False
    if layout.split and any(layout.split(dict.fromkeys(LABELS, "") | {"subject": name}) != "test" for name in subjects):
        return False
    is_unaltered = all(np.array_equal(get_column(side, "digest"), get_column(side, "source_digest")) for side in sides)
    has_training_rows = any((get_column(side, "split") == "train").any() for side in sides)
    has_standard_roles = all(
        protocol.roles(search.probes)[0].all() and protocol.roles(search.gallery)[1].all() for search in searches
    )
    return is_unaltered and has_standard_roles and not has_training_rows
