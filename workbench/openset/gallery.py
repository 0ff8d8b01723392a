"""The enrolled subjects, and open-set identification against them."""

import hashlib
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from workbench.core.device import Device
from workbench.core.errors import WorkbenchError, format_items
from workbench.core.files import PathLike, write_bytes
from workbench.core.labels import (
    LABELS,
    get_column,
    get_nonempty_labels,
    is_generated_name,
    match_labels,
    qualify_subjects,
)
from workbench.core.provenance import Provenance, ResultType, get_provenance
from workbench.core.serialization import pack_tensors
from workbench.core.summary import Summarised
from workbench.core.validation import validate_integer, validate_type
from workbench.data.protocols import GENERAL, encode_shared_labels
from workbench.openset.calibration import compute_size_correction
from workbench.openset.cohort import (
    NON_MATED,
    OUTCOME_LABELS,
    GalleryIndex,
    SearchResult,
    encode_subjects,
    get_gallery_size,
)
from workbench.openset.entries import (
    clear_dataset,
    concat_entries,
    refresh_attrs,
    rename_subjects,
    restore_entries,
    serialize_entries,
)
from workbench.openset.fitting import restore_rejector
from workbench.openset.rejector import MASSES, MatchScores, Rejector
from workbench.retrieval.caveats import describe_searches
from workbench.retrieval.distances import convert_to_tensor
from workbench.retrieval.embeddings import get_model_identity, list_datasets, validate_embeddings, validate_same_model
from workbench.retrieval.protocols import Protocol, Search, resolve_protocol
from workbench.retrieval.ranking import count_views

REFIT_ADVICE = "Embed everything with one model, and fit its rejector with wb.openset.fit(wb.embed(model, validation))."


def _compute_digest(entries: xr.DataArray, rejector: Rejector) -> str:
    """Identify what a search depends on: the entries, their subjects, and the rejector's fitted scores."""
    columns = [get_column(entries, name).tolist() for name in ("subject", "digest")]
    state = [rejector.state[name].tolist() for name in ("cut", "edges") if name in rejector.state]
    return hashlib.sha256(repr([rejector.method, state, columns]).encode()).hexdigest()[:16]


class Gallery(Summarised):
    """Enrolled embeddings with a rejector.

    Parameters
    ----------
    enrolled
        The embeddings to enrol, which may be empty. Their coordinates are kept.
    rejector
        The result of ``wb.openset.fit`` or ``wb.openset.starter``, for the same model.

    Examples
    --------
    >>> features = wb.embeddings([[0], [1], [5], [6]], subject=list("aabb"), take=[1, 2, 1, 2])
    >>> wb.Gallery(features, wb.openset.fit(features, method="none")).subjects
    ['a', 'b']
    """

    def __init__(self, enrolled: xr.DataArray, rejector: Rejector | None = None) -> None:
        validate_type("rejector", rejector, Rejector, "the result of wb.openset.fit or wb.openset.starter")
        self._rejector = cast(Rejector, rejector)
        self.entries = enrolled

    @property
    def entries(self) -> xr.DataArray:
        """The enrolled embeddings, (sequence, part, channel)."""
        return self._entries

    @entries.setter
    def entries(self, entries: xr.DataArray) -> None:
        if getattr(entries, "sizes", {}).get("sequence") != 0:
            entries = validate_embeddings(entries)
            validate_same_model(
                get_model_identity(entries), self.rejector.source, "The entries and the rejector", REFIT_ADVICE
            )
        self._set_entries(entries.copy())

    @property
    def rejector(self) -> Rejector:
        """The rejector that accepts or rejects each search."""
        return self._rejector

    @rejector.setter
    def rejector(self, rejector: Rejector) -> None:
        entries = Gallery(self.entries, rejector).entries
        self._rejector = rejector
        self._set_entries(entries)

    def _set_entries(self, entries: xr.DataArray) -> None:
        rejector = self.rejector
        self._entries = entries if len(entries) else refresh_attrs(entries)
        self._indexes: dict[tuple[int, str], GalleryIndex] = {}
        self._get_correction = cache(lambda: compute_size_correction(rejector, entries, np.arange(len(entries)), None))
        self._get_digest = cache(lambda: _compute_digest(entries, rejector))

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def subjects(self) -> list[str]:
        """The names of the enrolled subjects."""
        return get_nonempty_labels(self.entries["subject"])

    def validate_compatible(self, embeddings: xr.DataArray) -> xr.DataArray:
        """Return validated ``embeddings``, or raise if they come from another model than the gallery's."""
        embeddings = validate_embeddings(embeddings)
        identity = get_model_identity(embeddings)
        validate_same_model(identity, self.rejector.source, "These embeddings and the rejector", REFIT_ADVICE)
        if len(self):
            validate_same_model(
                identity, get_model_identity(self.entries), "These embeddings and the gallery", REFIT_ADVICE
            )
        return embeddings

    def _qualify_subjects(self, embeddings: xr.DataArray) -> list[NDArray[np.str_]]:
        """Return the subjects of the entries and of ``embeddings``, spelt so that equal labels are one person.

        Two named data sets have different people. Directories and videos, whose names are generated, match by name.
        """
        sides = (self.entries, embeddings)
        gallery_datasets, datasets = (set(list_datasets(side)) for side in sides)
        names = gallery_datasets | datasets
        if len(names) < 2 or (gallery_datasets.isdisjoint(datasets) and any(map(is_generated_name, names))):
            return [get_column(side, "subject") for side in sides]
        labels = ("subject", "dataset", "source_digest")
        columns = (np.concatenate([get_column(side, label) for side in sides]) for label in labels)
        return np.split(qualify_subjects(*columns), [len(self)])

    def enrol(self, embeddings: xr.DataArray, *, subject: ArrayLike | None = None) -> Self:
        """Add entries in place. An embedding that its subject already has is skipped.

        Parameters
        ----------
        embeddings
            The embeddings to add. Where only they or only the gallery have a coordinate, the other rows get an empty
            value: "", False, NaN or NaT.
        subject
            One name for all rows, or one for each. It replaces their subject everywhere, including in their sequence
            names, and their data set name is dropped.

        Returns
        -------
        This gallery.

        Examples
        --------
        >>> features = wb.embeddings([[0], [1], [5], [6]], subject=["ann", "ann", "bob", "bob"], take=[1, 2, 1, 2])
        >>> gallery = wb.Gallery(features[:1], wb.openset.fit(features, method="none"))
        >>> gallery.enrol(features[2], subject="P17").entries["sequence"].values.tolist()
        ['ann/1', 'P17/1']
        """
        entries, added = self.entries, self.validate_compatible(embeddings)
        if subject is not None:
            added = rename_subjects(added, subject)
        if (get_column(added, "subject") == "").any():
            raise WorkbenchError(
                "Some rows of embeddings have no subject. Name them with enrol(embeddings, subject=...)."
            )
        if len(self):
            gallery_subjects, added_subjects = self._qualify_subjects(added)
            entries = entries.assign_coords(subject=("sequence", gallery_subjects))
            added = added.assign_coords(subject=("sequence", added_subjects))
            joined_datasets = set(get_column(entries, "dataset")[np.isin(gallery_subjects, added_subjects)].tolist())
            if list_datasets(added) and joined_datasets - {"", *list_datasets(added)}:
                added = clear_dataset(added, "entries from different data sets were joined by subject name")
        self._set_entries(concat_entries(entries, added))
        return self

    def remove(self, subject: str | Iterable[str]) -> Self:
        """Delete every entry of some subjects, in place. Files that were saved earlier are not changed.

        Parameters
        ----------
        subject
            One name or several.

        Returns
        -------
        This gallery.

        Examples
        --------
        >>> features = wb.embeddings([[0], [1], [5], [6]], subject=list("aabb"), take=[1, 2, 1, 2])
        >>> wb.Gallery(features, wb.openset.fit(features, method="none")).remove("a").subjects
        ['b']
        """
        self._set_entries(refresh_attrs(self.entries[~match_labels(self.entries, {"subject": subject})].copy()))
        return self

    def get_index(self, top: int, device: Device) -> GalleryIndex:
        """Return the cached search index, which ranks at least ``top`` subjects."""
        if not len(self):
            raise WorkbenchError("Nobody is enrolled. Add a subject with gallery.enrol(embeddings).")
        if (key := (validate_integer("top", top, 1), str(device))) not in self._indexes:
            self._indexes = {key: GalleryIndex(self.entries, self.rejector.transform, top, device)}
        return self._indexes[key]

    def _describe_search(self, probes: xr.DataArray, protocol: Protocol) -> Provenance:
        provenance = describe_searches([Search("", probes, self.entries)], protocol).replace(test_set="")
        caveats = self.rejector.list_caveats(probes)

        def count_probes_sharing(*labels: str) -> int:
            return int((encode_shared_labels(probes, self.entries, labels)[0] >= 0).sum())

        if protocol.by_view and count_views(probes, self.entries) > 1 and count_probes_sharing("view"):
            caveats.append("all views are searched together, so same-view matches count")
        if copy_count := count_probes_sharing("subject", "source_digest"):
            caveats.append(f"{copy_count:,} of {len(probes):,} probes are enrolled, and may not match their own copy")
        return provenance.with_caveats(*caveats)

    @torch.no_grad()
    def identify(self, probes: xr.DataArray, *, top: int = 1, device: Device = None) -> xr.Dataset:
        """Find each probe's nearest subject, and accept or reject it.

        Among the entries of a probe's own subject, the protocol's exclusions apply: a copy of the probe, and entries
        from its camera. All views are searched together, unlike in ``wb.evaluate``, and the caveats say so.

        Parameters
        ----------
        probes
            Embeddings from the gallery's model. They need no subject labels.
        top
            The number of nearest subjects to list.
        device
            The device of the search.

        Returns
        -------
        A Dataset over ``sequence``: the ``nearest`` subject, its ``entry`` and ``distance``; the masses ``match``,
        ``mismatch`` and ``uncertainty``; and ``accepted``. If ``top`` > 1, ``candidates`` and ``candidate_distance``
        list the nearest subjects. ``outcome`` is the ground truth by the probes' labels: known, mistaken or stranger.

        Examples
        --------
        >>> features = wb.embeddings([[0], [1], [5], [6]], subject=list("aabb"), take=[1, 2, 1, 2])
        >>> answers = wb.Gallery(features[::2], wb.openset.fit(features, method="none")).identify(features[1::2])
        >>> answers["nearest"].values.tolist(), answers["outcome"].values.tolist()
        (['a', 'b'], ['known', 'known'])
        """
        probes, index = self.validate_compatible(probes), self.get_index(top, device)
        protocol = resolve_protocol(probes, get_provenance(probes[:1]).protocol or GENERAL.name)
        gallery_subjects, probe_subjects = self._qualify_subjects(probes)
        ranker, values = index.ranker, convert_to_tensor(probes.values)
        probe_ids = ranker.find_subject_ids(probe_subjects, gallery_subjects)
        get_protocol_mask = protocol.make_exclusion(probes, self.entries)

        def get_exclusion_mask(rows: slice) -> NDArray[np.bool_] | None:
            # A copy under another name is not scored as correct, and finding it is how a renamed walk is identified.
            mask = get_protocol_mask(rows)
            return None if mask is None else mask & (probe_ids[rows, None] == ranker.subject_ids).numpy()

        results, blocks = [], []
        for rows, ranking in index.iter_rankings(values, get_exclusion_mask):
            results.append(ranker.build_result(ranking))
            blocks.append(
                (ranking.has_mate(probe_ids[rows]), ranking.entry_indices[:, :top], ranking.distances[:, :top])
            )
        result = SearchResult.concat(results)._replace(probe_indices=torch.arange(len(values)))
        is_mated, top_indices, top_distances = (torch.cat(column) for column in zip(*blocks, strict=True))
        outcomes = result.classify_outcomes(is_mated, ranker.subject_ids[result.entry_indices] == probe_ids).numpy()
        is_named_by_file = (get_column(probes, "named_by") == "file") & (outcomes == NON_MATED)
        scores = self.rejector.opinion(result, values, index.embeddings)

        def get_labels(name: str, entry_indices: torch.Tensor, distances: torch.Tensor) -> NDArray[np.str_]:
            return np.where(distances.isfinite().numpy(), get_column(self.entries, name)[entry_indices.numpy()], "")

        has_candidate = result.distance.isfinite()
        if scores.masses is not None:
            scores = scores._replace(masses=scores.masses.where(has_candidate[:, None], torch.tensor([0.0, 0.0, 1.0])))
        scores = scores._replace(score=scores.score.where(has_candidate, -torch.inf))
        columns = {
            "nearest": get_labels("subject", result.entry_indices, result.distance),
            "entry": get_labels("sequence", result.entry_indices, result.distance),
            "distance": result.distance.numpy(),
            "score": scores.score.numpy(),
            "outcome": np.where((probe_subjects == "") | is_named_by_file, "", np.array(OUTCOME_LABELS)[outcomes]),
        }
        variables = {name: ("sequence", column) for name, column in columns.items()}
        answers = xr.Dataset(variables, probes["sequence"].coords, probes.attrs)
        if top > 1:
            answers["candidates"] = ("sequence", "rank"), get_labels("subject", top_indices, top_distances)
            answers["candidate_distance"] = ("sequence", "rank"), top_distances.numpy()
            answers.coords["rank"] = np.arange(1, top_indices.shape[1] + 1)
        answers = self._assign_decisions(answers, self.rejector, scores)
        return self._describe_search(probes, protocol).attach(answers, ResultType.ANSWERS)

    def _assign_decisions(self, answers: xr.Dataset, rejector: Rejector, scores: MatchScores) -> xr.Dataset:
        size = get_gallery_size(encode_subjects(get_column(self.entries, "subject")).bincount())
        decision = rejector.decide(scores, size, self._get_correction())
        columns = dict(zip(MASSES, decision.masses.T, strict=True)) | {"accepted": decision.accepted}
        return answers.assign({name: ("sequence", column.numpy()) for name, column in columns.items()}).assign_attrs(
            method=rejector.method,
            cut=decision.threshold,
            stranger_rate=decision.stranger_rate,
            gallery_digest=self._get_digest(),
        )

    def rejudge(self, answers: xr.Dataset, **operating_point: Any) -> xr.Dataset:
        """Decide this gallery's answers again at another operating point, without searching.

        Parameters
        ----------
        answers
            The result of ``identify``. It is refused if entries were enrolled or removed since.
        **operating_point
            ``stranger_rate`` or ``false_accept_rate``, as in ``wb.openset.fit``.

        Returns
        -------
        A copy of ``answers`` with the new decisions.

        Examples
        --------
        >>> features = wb.embeddings([[0], [1], [5], [6], [10], [11]], subject=list("aabbcc"), take=[1, 2] * 3)
        >>> gallery = wb.Gallery(features[:4:2], wb.openset.fit(features, method="threshold"))
        >>> gallery.rejudge(gallery.identify(features[1::2]), stranger_rate=0)["accepted"].values.tolist()
        [True, True, True]
        """
        if not isinstance(answers, xr.Dataset) or not {"nearest", "entry", "score", *MASSES} <= set(answers):
            raise WorkbenchError(f"answers must be the result of gallery.identify, not {type(answers).__name__}.")
        answers = answers if "sequence" in answers.dims else answers.expand_dims("sequence")
        # The names are checked too, because format 1 answers have no digest, and xr.concat keeps only the first.
        missing_subjects = sorted(set(answers["nearest"].values.tolist()) - {"", *self.subjects})
        digest = self._get_digest()
        if missing_subjects or answers.attrs.get("gallery_digest", digest) != digest:
            removed = f" It no longer holds {format_items(missing_subjects)}." if missing_subjects else ""
            raise WorkbenchError(
                f"answers come from another gallery, or from this one before enrol or remove changed it.{removed} "
                "Call gallery.identify(probes) again."
            )
        masses = torch.from_numpy(np.stack([answers[mass].values for mass in MASSES], axis=1))
        scores = MatchScores(torch.tensor(answers["score"].values), masses if masses[:, 2].any() else None)
        return self._assign_decisions(answers, self.rejector.with_settings(**operating_point), scores)

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write the entries, their coordinates and the rejector, for ``wb.load``. The file holds biometric data.

        Parameters
        ----------
        path
            The file, usually ending in .safetensors.
        overwrite
            Whether to replace an existing file.

        Returns
        -------
        The path of the file.

        Examples
        --------
        >>> features = wb.embeddings([[0], [1], [5], [6]], subject=list("aabb"), take=[1, 2, 1, 2])
        >>> wb.load(wb.Gallery(features, wb.openset.fit(features, method="none")).save("gallery.safetensors")).subjects
        ['a', 'b']
        """
        header, tensors = self.rejector.serialize()
        tensors["entries"] = torch.tensor(self.entries.values)
        content = pack_tensors("gallery", header | serialize_entries(self.entries), tensors)
        return write_bytes(path, content, overwrite=overwrite)

    def summary(self) -> dict[str, object]:
        """Return the rows that a notebook displays."""
        rows: dict[str, object] = {
            "people": f"{len(self.subjects):,}: {format_items(self.subjects)}",
            "entries": f"{len(self):,}",
        }
        for label in LABELS[1:]:
            if values := get_nonempty_labels(self.entries[label]):
                rows[f"{label}s"] = format_items(values)
        return rows | self.rejector.summary()


def restore_gallery(header: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> Gallery:
    """Rebuild a gallery from the content of its file."""
    return Gallery(restore_entries(header, tensors["entries"].numpy()), restore_rejector(header, tensors))
