"""Per-sequence labels: conversion, ordering, naming and selection."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from natsort import natsort_keygen
from numpy.typing import ArrayLike, NDArray

from workbench.core.errors import WorkbenchError, format_items
from workbench.core.validation import validate_choice, validate_integer

LABELS = ("subject", "condition", "take", "view")
# Row coordinates that identify content and origin. They are not labels to group, colour or display by.
INTERNAL_COORDINATES = ("provenance", "digest", "source_digest", "video")
# wb.evaluate sorts the same labels on every slider move.
_get_natural_key = lru_cache(1 << 14, typed=True)(natsort_keygen())


def make_sequence_names(labels: Mapping[str, Sequence[str]]) -> list[str]:
    """Return a unique name for each sequence, such as ``001/nm-01/090``."""
    name_counts: Counter[str] = Counter()
    names = []
    for subject, condition, take, view in zip(*(labels[label] for label in LABELS), strict=True):
        name = "/".join(filter(None, [subject, "-".join(filter(None, [condition, take])), view])) or "walk"
        name_counts[name] += 1
        names.append(name if name_counts[name] == 1 else f"{name}#{name_counts[name]}")
    return names


def convert_labels(name: str, values: Any, count: int) -> NDArray[np.str_]:
    """Return one string for each of ``count`` sequences, from a list or from a scalar."""
    labels = np.asarray("" if values is None else values)
    if labels.ndim == 0:
        labels = np.full(count, labels.item())
    if labels.shape != (count,):
        raise WorkbenchError(f"{name}= has {len(labels)} labels for {count} sequences. Pass one for each sequence.")
    return np.strings.decode(labels, "utf-8") if labels.dtype.kind == "S" else np.array(list(map(str, labels)), str)


def get_unique_labels(values: ArrayLike) -> list[str]:
    """Return the distinct labels in natural order: 2 before 10."""
    return sorted(np.unique(np.asarray(values)).tolist(), key=_get_natural_key)


def get_nonempty_labels(values: ArrayLike) -> list[str]:
    """Return the distinct labels in natural order, without the empty string."""
    return [label for label in get_unique_labels(values) if label]


def encode_labels(values: NDArray[Any], labels: list[str]) -> NDArray[np.intp]:
    """Return each value's index in ``labels``, or -1."""
    indices = {label: index for index, label in enumerate(labels)}
    return np.array([indices.get(value, -1) for value in np.asarray(values).tolist()], np.intp)


def factorize_labels(values: NDArray[Any]) -> tuple[NDArray[np.intp], list[str]]:
    """Return each value's index among the distinct labels, and those labels in natural order."""
    labels = get_unique_labels(values)
    order = np.argsort(labels)
    return order[np.searchsorted(np.array(labels)[order], values)], labels


def get_column(labelled: xr.Dataset | xr.DataArray, name: str) -> NDArray[Any]:
    """Return the values of a per-sequence label, or empty strings if it is absent.

    This avoids the cost of ``labelled[name]``, which builds a DataArray with every coordinate.
    """
    variables = _get_variables(labelled)
    return variables[name].values if name in variables else np.full(labelled.sizes["sequence"], "")


def _get_variables(labelled: xr.Dataset | xr.DataArray) -> Mapping[Any, xr.Variable]:
    return labelled.variables if isinstance(labelled, xr.Dataset) else labelled.coords.variables


def is_generated_name(dataset: str) -> bool:
    """Return whether a data set name was derived from a path or from content, which gives it a hash as suffix."""
    return re.search(r" [0-9a-f]{6}$", dataset) is not None


def qualify_subjects(subjects: NDArray[Any], datasets: NDArray[Any], digests: NDArray[Any]) -> NDArray[np.str_]:
    """Spell a subject as ``dataset:name`` exactly where two named data sets use that name for different people.

    Data sets that hold the same sequence under a name use it for the same person.
    """
    prefixes = np.strings.add(datasets, ":")
    names = np.array([name.removeprefix(prefix) for name, prefix in zip(subjects.tolist(), prefixes, strict=True)])
    rows = pd.DataFrame({"name": names, "dataset": datasets, "digest": digests})
    rows = rows[(names != "") & (datasets != "")]
    dataset_counts = rows.groupby("name")["dataset"].nunique()
    copy_counts = rows.groupby(["name", "digest"])["dataset"].nunique().groupby("name").max()
    is_ambiguous = np.isin(names, dataset_counts.index[dataset_counts > copy_counts].tolist()) & (datasets != "")
    return np.where(is_ambiguous, np.strings.add(prefixes, names), names)


def get_sequence_index(labelled: xr.Dataset | xr.DataArray, key: Any) -> int:
    """Return the index of a sequence that is given by index or by name."""
    count = labelled.sizes["sequence"]
    if not isinstance(key, str):
        return validate_integer("sequence", key, -count, count - 1) % count
    names = get_column(labelled, "sequence")
    indices = np.flatnonzero(names == key)
    if not len(indices):
        raise WorkbenchError(f"No sequence is named {key!r}. The names are {format_items(names, 4)}.")
    return int(indices[0])


def match_labels(labelled: xr.Dataset | xr.DataArray, labels: dict[str, Any]) -> NDArray[np.bool_]:
    """Return a mask of the sequences that match every label. A value that never occurs is an error."""
    mask = np.ones(labelled.sizes["sequence"], bool)
    for label, selection in labels.items():
        validate_choice("label", label, [str(name) for name in _get_variables(labelled)])
        column = get_column(labelled, label)
        is_scalar = isinstance(selection, str) or not isinstance(selection, Iterable)
        if isinstance(selection, xr.DataArray):
            values = np.atleast_1d(selection.values).tolist()
        else:
            values = [selection] if is_scalar else list(selection)
        available = set(column.tolist())
        if missing := [value for value in values if value not in available]:
            raise WorkbenchError(
                f"No walk has {label} {format_items(map(repr, missing))}. Labels are text, spelt as in the data: "
                f"{format_items(map(repr, get_unique_labels(column)))}."
            )
        mask &= np.isin(column, values)
    return mask
