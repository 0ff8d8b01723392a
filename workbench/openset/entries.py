"""A gallery's entries: renaming, joining and storing them without losing or leaking a coordinate."""

import json
import re
from collections.abc import Mapping
from itertools import count
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from workbench.core.errors import WorkbenchError
from workbench.core.labels import INTERNAL_COORDINATES, LABELS, convert_labels, get_column, make_sequence_names
from workbench.core.provenance import Provenance, get_provenance, read_records, write_records
from workbench.retrieval.embeddings import DIMS

# The value of a coordinate, by dtype kind, for rows that were enrolled without it. Other kinds get NaN.
MISSING_VALUES: dict[str, Any] = {
    "U": "",
    "O": None,
    "b": False,
    "M": np.datetime64("NaT", "s"),
    "m": np.timedelta64("NaT", "s"),
}


def get_row_columns(entries: xr.DataArray) -> dict[str, NDArray[Any]]:
    """Return each coordinate that describes the rows, with a scalar one repeated for every row."""
    return {
        str(name): variable.values if variable.ndim else np.repeat(variable.values, len(entries))
        for name, variable in entries.coords.variables.items()
        if variable.dims in ((), ("sequence",))
    }


def _assign_columns(entries: xr.DataArray, **columns: ArrayLike) -> xr.DataArray:
    return entries.assign_coords({name: ("sequence", column) for name, column in columns.items()})


def clear_dataset(entries: xr.DataArray, caveat: str = "") -> xr.DataArray:
    """Detach rows from their data set, so that their subjects are identified by name alone."""
    records = {text: record.replace(dataset="").with_caveats(caveat) for text, record in read_records(entries).items()}
    entries = _assign_columns(write_records(entries, records), dataset=np.full(len(entries), ""))
    return entries.drop_attrs(deep=False)


def _replace_name(value: object, old_name: str, new_name: str) -> object:
    """Replace ``old_name`` where it is not part of a longer word. A name without letters may equal a take or a view."""
    if not isinstance(value, str) or not any(map(str.isalpha, old_name)):
        return value
    return new_name.join(re.split(rf"(?<![^\W\d_]){re.escape(old_name)}(?![^\W\d_])", value, flags=re.IGNORECASE))


def rename_subjects(entries: xr.DataArray, subject: ArrayLike) -> xr.DataArray:
    """Give rows new subjects, and remove the old names from everything else that the rows carry."""
    old_names, new_names = get_column(entries, "subject"), convert_labels("subject", subject, len(entries))
    # A data set, take or condition can be named after the person's directory or video file.
    entries = clear_dataset(entries)
    columns = get_row_columns(entries)
    for name, column in columns.items():
        if column.dtype.kind in "UO" and name not in INTERNAL_COORDINATES:
            values = list(map(_replace_name, column.tolist(), old_names.tolist(), new_names.tolist()))
            columns[name] = np.array(values, str if column.dtype.kind == "U" else object)
    columns["subject"] = new_names
    columns["sequence"] = np.array(make_sequence_names({name: columns[name].tolist() for name in LABELS}))
    return _assign_columns(entries, **columns)


def _make_names_unique(names: NDArray[np.str_], used_names: set[str]) -> NDArray[np.str_]:
    unique_names = []
    for name in names.tolist():
        candidates = (name if number == 1 else f"{name}#{number}" for number in count(1))
        unique_names.append(next(candidate for candidate in candidates if candidate not in used_names))
        used_names.add(unique_names[-1])
    return np.array(unique_names, str)


def concat_entries(entries: xr.DataArray, added: xr.DataArray) -> xr.DataArray:
    """Append the rows of ``added`` that ``entries`` lacks, keeping every coordinate of both."""
    subjects, added_subjects = get_column(entries, "subject"), get_column(added, "subject")
    is_comparable = np.isin(subjects, added_subjects)
    values = np.concatenate([entries.values[is_comparable], added.values]).astype(np.float32)
    keys = pd.Index(zip([*subjects[is_comparable], *added_subjects], map(bytes, values), strict=True))
    added = added[~keys.duplicated()[is_comparable.sum() :]]
    used_names = set(get_column(entries, "sequence").tolist())
    added = _assign_columns(added, sequence=_make_names_unique(get_column(added, "sequence"), used_names))
    sides = [(len(side), get_row_columns(side)) for side in (entries, added) if len(side)]
    columns = {}
    for name, example in (sides[-1][1] | sides[0][1]).items():
        missing_value = MISSING_VALUES.get(example.dtype.kind, np.nan)
        parts = [side.get(name, np.full(row_count, missing_value)) for row_count, side in sides]
        kinds = {part.dtype.kind for part in parts}
        if len(kinds) > 1 and not (kinds <= set("biuf") or "O" in kinds or name in INTERNAL_COORDINATES):
            dtypes = " and ".join(str(part.dtype) for part in parts)
            raise WorkbenchError(f"The coordinate {name!r} has dtypes {dtypes} in the gallery and in embeddings.")
        columns[name] = ("sequence", np.concatenate(parts))
    other_coordinates = {name: variable for name, variable in entries.coords.variables.items() if name not in columns}
    coordinates = {name: variable for name, variable in other_coordinates.items() if "sequence" not in variable.dims}
    values = np.concatenate([entries.values, added.values])
    return refresh_attrs(xr.DataArray(values, coordinates | columns, DIMS, "embedding", entries.attrs))


def refresh_attrs(entries: xr.DataArray) -> xr.DataArray:
    """Derive the provenance attributes from the rows, so that they say nothing about rows that were removed."""
    attrs, entries = entries.attrs, entries.drop_attrs(deep=False)
    if not len(entries):
        return entries.assign_attrs(Provenance().replace_attrs(attrs))
    return entries.assign_attrs(get_provenance(entries).replace_attrs(attrs))


def serialize_entries(entries: xr.DataArray) -> dict[str, Any]:
    """Return the header fields that ``restore_entries`` reads."""
    columns = get_row_columns(entries)
    record_indices, records = pd.factorize(columns.pop("provenance", np.array([], object)))
    columns |= {name: np.strings.decode(column) for name, column in columns.items() if column.dtype.kind == "S"}
    dtypes = {name: column.dtype.str for name, column in columns.items() if column.dtype.kind != "U"}
    labels = {
        name: (column.astype(np.int64) if column.dtype.kind in "mM" else column) for name, column in columns.items()
    }
    header = {"labels": labels, "label_dtypes": dtypes, "records": records, "record_indices": record_indices}

    def convert_value(value: object) -> object:
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)

    return json.loads(json.dumps(header | {"attrs": entries.attrs}, default=convert_value))


def restore_entries(header: Mapping[str, Any], values: NDArray[Any]) -> xr.DataArray:
    """Rebuild entries. Format 1 has only ``labels`` and ``attrs``."""
    dtypes = header.get("label_dtypes", {})
    columns = {
        name: np.array(column, dtypes.get(name, None if column else str)) for name, column in header["labels"].items()
    }
    if header.get("records"):
        columns["provenance"] = np.array(header["records"], object)[header["record_indices"]]
    return _assign_columns(xr.DataArray(values, None, DIMS, "embedding", header["attrs"]), **columns)
