"""A labelled set of sequences whose frames stay on disk until they are accessed."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any, overload

import cv2
import numpy as np
import pandas as pd
import xarray as xr
from natsort import natsorted
from numpy.typing import ArrayLike, NDArray

from workbench.core import files
from workbench.core.errors import WorkbenchError, format_items
from workbench.core.labels import get_nonempty_labels, get_sequence_index, match_labels
from workbench.core.progress import create_progress_bar
from workbench.core.summary import Summarised
from workbench.core.validation import validate_integer
from workbench.data.alignment import SIZE, Pixels
from workbench.data.datasets import get_card_name
from workbench.data.limits import validate_frame_count
from workbench.data.records import Clip, Prepared, ReportRecord, pack
from workbench.data.store import (
    FILE_NAME,
    Columns,
    Store,
    compute_cache_key,
    create_store_directory,
    is_store,
    open_writable_store,
)

ATTRIBUTES = ("dataset", "layout", "protocol", "origin", "preparation")


class Card(str):
    """Markdown that a notebook renders."""

    def _repr_markdown_(self) -> str:
        return str(self)


def get_function_name(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def get_subject_keys(index: xr.Dataset) -> list[tuple[str, str]]:
    """Return each row's data set and its subject's name in that data set, which ``concat_walks`` does not change."""
    subjects = index["source_subject" if "source_subject" in index else "subject"].values.tolist()
    datasets = index["dataset"].values.tolist() if "dataset" in index else [index.attrs["dataset"]] * len(subjects)
    return list(zip(datasets, subjects, strict=True))


def _convert_mapped_clip(name: str, result: ArrayLike) -> Pixels:
    """Return the result of a ``map_clips`` function as uint8, or raise if that would change its values."""
    clip = np.asarray(result)
    if clip.shape[1:] != (SIZE, SIZE) or not len(clip) or clip.dtype.kind not in "buif":
        raise WorkbenchError(
            f"For {name}, function returned {type(result).__name__} of shape {clip.shape}. "
            f"Return a numeric array of shape (frames, {SIZE}, {SIZE}) with at least one frame."
        )
    validate_frame_count(name, len(clip))
    if clip.dtype == bool:
        return clip.astype(np.uint8) * 255
    # A maximum of 1 means a 0-to-1 scale, which a model would see as a black image.
    if clip.dtype != np.uint8 and (clip.max() == 1 or not np.array_equal(clip, clip.clip(0, 255).round())):
        raise WorkbenchError(
            f"For {name}, function returned {clip.dtype} values from {clip.min():g} to {clip.max():g}. "
            "Return integers on a scale of 0 to 255, for example with .astype('uint8'), or a bool mask."
        )
    return clip.astype(np.uint8, copy=False)


class Walks(Summarised):
    """Sequences of silhouettes and their labels, as returned by ``wb.data.load``.

    ``walks[i]`` and ``walks[name]`` give one sequence's aligned uint8 frames, of shape (frames, 64, 64). A slice, a
    mask or a list of indices gives a selection, which shares the store.

    Parameters
    ----------
    stores
        The stores that hold the pixels.
    index
        A Dataset over ``sequence`` with ``subject``, ``condition``, ``take``, ``view``, ``frames``, ``digest`` (of the
        pixels), ``path`` (in the source) and ``store`` (an index into ``stores``).

    Examples
    --------
    >>> walks = wb.data.demo()
    >>> walks[0].shape[1:], len(walks[:10])
    ((64, 64), 10)
    """

    def __init__(self, stores: Sequence[Store], index: xr.Dataset) -> None:
        self.stores = tuple(stores)
        if "store" not in index:
            index = index.assign(store=("sequence", np.zeros(index.sizes["sequence"], np.int32)))
        self.index = index

    @classmethod
    def open(cls, directory: Path) -> "Walks":
        """Open all the walks of a store. ``wb.data.load`` and ``wb.load`` call this.

        Parameters
        ----------
        directory
            The absolute path of the store.

        Returns
        -------
        The walks of its catalogue.

        Examples
        --------
        >>> len(wb.data.Walks.open(wb.data.demo().path))
        880
        """
        store = Store(directory)
        header, columns = store.get_catalogue()
        attributes = {name: header[name] for name in ATTRIBUTES if name in header}
        variables = {name: ("sequence", values) for name, values in columns.items()}
        return cls([store], xr.Dataset(variables, attrs=attributes))

    @classmethod
    def from_index(cls, index: xr.Dataset, header: Mapping[str, Any]) -> "Walks":
        """Reopen a selection without copying its pixels.

        Parameters
        ----------
        index
            The selection's ``index``.
        header
            The result of its ``get_store_header``.

        Returns
        -------
        The selection. Raises WorkbenchError if a store that it uses is missing.

        Examples
        --------
        >>> walks = wb.data.demo()[:3]
        >>> len(wb.data.Walks.from_index(walks.index, walks.get_store_header()))
        3
        """
        walks = cls([Store(Path(path).resolve()) for path in header.get("stores") or [header["store"]]], index)
        if missing := [store.directory for store in walks._get_used_stores().values() if not is_store(store.directory)]:
            raise WorkbenchError(f"The prepared data is no longer at {format_items(missing)}. Load the data again.")
        return walks

    def get_store_header(self) -> dict[str, Any]:
        """Return the locations of the stores, for ``from_index``.

        Returns
        -------
        JSON-serializable fields: ``store``, and ``stores`` if there are several.

        Examples
        --------
        >>> list(wb.data.demo().get_store_header())
        ['store']
        """
        paths = [str(store.directory) for store in self.stores]
        return {"store": paths[0]} if len(paths) == 1 else {"store": paths[0], "stores": paths}

    def _get_column(self, name: str) -> NDArray[Any]:
        return self.index.variables[name].values  # avoids constructing a DataArray on each access

    def _get_used_stores(self) -> dict[int, Store]:
        return {index: self.stores[index] for index in np.unique(self._get_column("store")).tolist() or [0]}

    def _get_headers(self) -> list[dict[str, Any]]:
        return [store.get_header() or self.index.attrs for store in self._get_used_stores().values()]

    def _read_clip(self, row: int) -> Pixels:
        return self.stores[self._get_column("store")[row]].get_frames(int(self._get_column("digest")[row]))

    def __len__(self) -> int:
        return len(self._get_column("digest"))

    def __iter__(self) -> Iterator[Pixels]:
        return map(self._read_clip, range(len(self)))

    @overload
    def __getitem__(self, key: int | np.integer[Any] | str) -> Pixels: ...
    @overload
    def __getitem__(self, key: slice | list[int] | NDArray[Any]) -> "Walks": ...
    def __getitem__(self, key: Any) -> "Pixels | Walks":
        if isinstance(key, int | np.integer | str):
            return self._read_clip(get_sequence_index(self.index, key))
        try:
            rows = np.arange(len(self))[key if isinstance(key, slice | list) else np.asarray(key)]
        except IndexError as error:
            raise WorkbenchError(
                f"Cannot select from {len(self)} walks: {error}. Use indices or a mask, or walks.sel for labels."
            ) from error
        return Walks(self.stores, self.index.isel(sequence=rows))

    @property
    def path(self) -> Path:
        """The directory of the whole prepared store, which ``wb.data.load`` reopens. ``save`` writes a selection."""
        directories = [store.directory for store in self._get_used_stores().values()]
        if len(directories) > 1:
            raise WorkbenchError(
                f"These walks are in {len(directories)} stores ({format_items(directories, 3)}), so they have no "
                "single path. Write them to one with wb.save(walks, path)."
            )
        return directories[0]

    @property
    def subjects(self) -> list[str]:
        """The distinct subject labels, in natural order."""
        return get_nonempty_labels(self.index["subject"])

    @property
    def fingerprint(self) -> str:
        """A hash of the pixels and the subject labels, in row order."""
        return compute_cache_key(self._get_column("digest").tobytes(), self._get_column("subject").tolist())

    @property
    def report(self) -> pd.DataFrame:
        """What preparation dropped or repaired in the whole store: ``path``, ``reason``, ``action`` and ``code``."""
        records = [record for store in self._get_used_stores().values() for record in store.get_report_records()]
        rows = natsorted((record.path, record.action, record.reason, record.code) for record in records)
        return pd.DataFrame(rows, columns=["path", "action", "reason", "code"])[["path", "reason", "action", "code"]]

    def _get_card_names(self) -> list[str]:
        names = (name for header in self._get_headers() for name in header.get("cards") or [get_card_name(header)])
        return list(dict.fromkeys(names))

    @property
    def card(self) -> Card:
        """The data card of each data set: its source, terms, protocol and known defects."""
        directory = files.get_package_directory("data_cards")
        return Card("\n".join((directory / f"{name}.md").read_text("utf-8") for name in self._get_card_names()))

    @property
    def previews(self) -> list[str]:
        """The paths of the video tracks, kept or dropped, that ``preview`` accepts."""
        return natsorted({path for store in self._get_used_stores().values() for path in store.get_preview_paths()})

    def preview(self, walk: int | str) -> Pixels:
        """Return an image of the stages from video to silhouette.

        Parameters
        ----------
        walk
            A sequence's index or name, or one of ``previews``.

        Returns
        -------
        An RGB image, with the stages side by side.

        Examples
        --------
        >>> wb.data.load("videos").preview(0)  # doctest: +SKIP
        """
        images = (store.get_preview(walk) for store in self._get_used_stores().values() if isinstance(walk, str))
        image = next(filter(None, images), None)
        if image is None:
            row = get_sequence_index(self.index, walk)
            image = self.stores[self._get_column("store")[row]].get_preview(str(self._get_column("path")[row]))
        if image is None:
            raise WorkbenchError("Only walks extracted from videos have a preview. Use walks[i] for the frames.")
        return np.asarray(cv2.imdecode(np.frombuffer(image, np.uint8), cv2.IMREAD_COLOR))[..., ::-1]

    def sel(self, **labels: str | Iterable[str]) -> "Walks":
        """Select the walks that match every given label.

        Parameters
        ----------
        **labels
            A value, or a list of values, for any variable of ``index``. A value that never occurs is an error.

        Returns
        -------
        The selection.

        Examples
        --------
        >>> len(wb.data.demo().sel(subject=["001", "002"], view="090"))
        8
        """
        return self[match_labels(self.index, labels)]

    def drop(self, **labels: str | Iterable[str]) -> "Walks":
        """Select the walks that ``sel`` would exclude.

        Parameters
        ----------
        **labels
            As for ``sel``.

        Returns
        -------
        The selection.

        Examples
        --------
        >>> len(wb.data.demo().drop(subject="001").subjects)
        19
        """
        return self[~match_labels(self.index, labels)]

    def split(self, *, validation: int | None = None, train: int | Iterable[str] | None = None) -> tuple["Walks", ...]:
        """Split by subject, as the data set or its ``partition=`` prescribes, or else into halves.

        Parameters
        ----------
        validation
            The number of training subjects to hold out.
        train
            Overrides the split: the number of leading subjects to train on, or their names.

        Returns
        -------
        ``(train, test)``, or ``(train, validation, test)`` if ``validation`` is given.

        Examples
        --------
        >>> [len(part.subjects) for part in wb.data.demo().split(train=12, validation=2)]
        [10, 2, 8]
        """
        subjects, subject_column = self.subjects, self._get_column("subject")
        if train is None and "split" in self.index:
            train_mask, test_mask = (self._get_column("split") == name for name in ("train", "test"))
        else:
            if train is None:
                train = subjects[: len(subjects) // 2]
            elif isinstance(train, int | np.integer):
                train = subjects[: validate_integer("train", train, 1, len(subjects) - 1)]
            train_mask = match_labels(self.index, {"subject": train})
            test_mask = ~train_mask
        advice = f"Choose a split with walks.split(train={max(len(subjects) // 2, 1)}), or load with partition=."
        for name, mask in (("test", test_mask), ("training", train_mask)):
            if not mask.any():
                raise WorkbenchError(
                    f"The standard {name} set is absent: these walks hold only subjects {format_items(subjects)}. "
                    + advice
                )
        if overlap := get_nonempty_labels(np.intersect1d(subject_column[train_mask], subject_column[test_mask])):
            raise WorkbenchError(f"Subjects {format_items(overlap)} are in both the training and test sets. {advice}")
        if validation is None:
            return self[train_mask], self[test_mask]
        return (*self[train_mask].hold_out(validation), self[test_mask])

    def hold_out(self, count: int) -> tuple["Walks", "Walks"]:
        """Separate the last subjects from the others.

        Parameters
        ----------
        count
            The number of subjects to hold out. At least two subjects must remain.

        Returns
        -------
        The walks of the remaining subjects, and those of the held-out subjects.

        Examples
        --------
        >>> wb.data.demo().hold_out(2)[1].subjects
        ['019', '020']
        """
        subjects = self.subjects
        count = validate_integer("validation", count, 0, max(len(subjects) - 2, 0))
        held_out_mask = np.isin(self._get_column("subject"), subjects[len(subjects) - count :])
        return self[~held_out_mask], self[held_out_mask]

    def map_clips(self, function: Callable[[Pixels], ArrayLike]) -> "Walks":
        """Apply a function to every clip, one at a time, and store the results without realigning them.

        Parameters
        ----------
        function
            Takes uint8 frames of shape (frames, 64, 64), which it may modify. Returns any number of such frames, as
            integers from 0 to 255 or as a bool mask.

        Returns
        -------
        Walks in a new store in the user's cache, with the same labels, data set and protocol. If any pixel changed,
        ``index["source_digest"]`` identifies each original, and ``index.attrs["preparation"]`` names the function.

        Examples
        --------
        >>> def hide_legs(clip):
        ...     clip[:, 40:] = 0
        ...     return clip
        >>> hidden = wb.data.demo()[:3].map_clips(hide_legs)
        >>> int(hidden[0][:, 40:].max())
        0
        """
        if not callable(function):
            raise WorkbenchError(f"function must be a callable from clip to clip, not {type(function).__name__}.")
        names = self._get_column("sequence")
        clips = (_convert_mapped_clip(name, function(clip)) for name, clip in zip(names, self, strict=True))
        with files.create_scratch_directory() as scratch_directory:
            with open_writable_store(scratch_directory) as store:
                header, columns = self._write_clips(store, clips, include_previews=False)
                if not np.array_equal(columns["digest"], self._get_column("digest")):
                    columns.setdefault("source_digest", self._get_column("digest"))
                    steps = [header.get("preparation"), f"map_clips({get_function_name(function)})"]
                    header["preparation"] = ", ".join(filter(None, steps))
                store.publish(header, columns)
            # Named by content, never by the function, whose globals may have changed since an earlier call.
            key = compute_cache_key(header, {name: values.tolist() for name, values in columns.items()})
            directory = files.get_cache_directory("walks") / f"mapped-{key[:12]}"
            with files.translate_write_errors(directory):
                directory.mkdir(mode=0o700, exist_ok=True)
                if not is_store(directory):
                    (scratch_directory / FILE_NAME).replace(directory / FILE_NAME)
        return Walks.open(directory)

    def save(self, path: files.PathLike, *, overwrite: bool = False) -> Path:
        """Write these walks alone to a new store, which ``wb.load`` and ``wb.data.load`` open.

        The store holds no pixels, previews or report rows of walks outside the selection.

        Parameters
        ----------
        path
            The store's directory.
        overwrite
            Replace a store that is already there.

        Returns
        -------
        The path.

        Examples
        --------
        >>> path = wb.data.demo().sel(subject="001", view="090").save("selection")
        >>> wb.load(path).subjects
        ['001']
        """
        directory = files.convert_to_path(path)
        if directory.resolve().is_relative_to(files.get_cache_root() / "walks"):
            raise WorkbenchError(f"{directory} is in the cache, which other calls reuse. Choose another path.")
        create_store_directory(directory.resolve())
        with (
            files.write_atomically(directory / FILE_NAME, overwrite=overwrite) as temporary_path,
            open_writable_store(temporary_path.parent) as store,
        ):
            store.publish(*self._write_clips(store, iter(self), include_previews=True))
        # SQLite would apply the rollback journal of a killed load to the new file.
        (directory / f"{FILE_NAME}-journal").unlink(missing_ok=True)
        return directory

    def _write_clips(
        self, store: Store, clips: Iterator[Pixels], *, include_previews: bool
    ) -> tuple[dict[str, Any], Columns]:
        """Add one clip for each row to ``store``, and return the header and columns of their catalogue."""
        if not len(self):
            raise WorkbenchError("These walks are empty. Check the selection that created them.")
        columns = {}
        for name, variable in self.index.drop_vars("store").variables.items():
            if variable.dims not in ((), ("sequence",)):
                raise WorkbenchError(f"index[{name!r}] has dimensions {variable.dims}. Only labels can be stored.")
            values = np.broadcast_to(variable.values, len(self))
            columns[str(name)] = np.array(values.tolist(), str) if values.dtype.kind in "OT" else values
        # Two stores can use one path for different sequences.
        stores = self._get_used_stores()
        prefixes = {index: f"{index}/" if len(stores) > 1 else "" for index in stores}
        stored_clips = []
        with create_progress_bar("Writing", len(self), "walks") as bar:
            for row, (index, path) in enumerate(zip(self._get_column("store"), columns["path"].tolist(), strict=True)):
                prepared = Prepared([Clip(prefixes[index] + path, next(clips))])
                if include_previews and (image := stores[index].get_preview(path)):
                    prepared.previews[prefixes[index] + path] = image
                packed = pack(str(row), [prepared])
                store.add_unit(packed)
                stored_clips.append(packed.clips[0][0])
                bar.update()
        columns["path"] = np.array([clip.path for clip in stored_clips])
        columns["frames"] = np.array([clip.frame_count for clip in stored_clips])
        columns["digest"] = np.array([clip.digest for clip in stored_clips])
        records = [
            astuple(replace(record, path=prefixes[index] + record.path))
            for index in stores
            for record in self._get_selected_records(index)
        ]
        header = {name: self.index.attrs[name] for name in ATTRIBUTES if name in self.index.attrs}
        return header | {"cards": self._get_card_names(), "notes": records}, columns

    def _get_selected_records(self, store_index: int) -> list[ReportRecord]:
        """Return a store's report records that concern only the selected rows."""
        store = self.stores[store_index]
        selected_counts = Counter(self._get_column("path")[self._get_column("store") == store_index].tolist())
        # With pattern=, sequences of several subjects can share a directory.
        paths = selected_counts.keys() - (Counter(store.get_catalogue()[1]["path"].tolist()) - selected_counts).keys()
        return [
            record
            for record in store.get_report_records()
            if paths & {record.path, record.path.rpartition("/")[0], re.sub(r"\[\d+\]$", "", record.path)}
        ]

    def summary(self) -> dict[str, object]:
        """Return the fields that ``repr`` and a notebook display.

        Returns
        -------
        The data set, counts, labels, the report's totals, and any subjects whose walks were all dropped.

        Examples
        --------
        >>> wb.data.demo().sel(view="090").summary()["views"]
        '1: 090'
        """
        attributes = self.index.attrs
        fields: dict[str, object] = {
            "data": f"{attributes['dataset']} ({attributes['origin']} origin)",
            "layout": attributes["layout"],
            "walks": f"{len(self):,} ({int(self._get_column('frames').sum()):,} frames)",
        }
        if "preparation" in attributes:
            fields["preparation"] = attributes["preparation"]
        for label in ("subject", "condition", "view", "take"):
            if values := get_nonempty_labels(self.index[label]):
                fields[f"{label}s"] = f"{len(values):,}: {format_items(values, 11)}"
        if dropped_subjects := [name for header in self._get_headers() for name in header.get("dropped_subjects", [])]:
            fields["subjects with every walk dropped"] = format_items(dropped_subjects, 11)
        if counts := self.report["action"].value_counts().to_dict():
            fields["report"] = ", ".join(f"{count} {action}" for action, count in counts.items()) + " (see .report)"
        return fields
