"""Features that other programs wrote: OpenGait's export form, flat arrays with labels, and CSV."""

import re
import warnings
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from natsort import natsorted
from numpy.typing import NDArray

from workbench.core.errors import WorkbenchError, format_items
from workbench.core.files import make_corrupt_file_error
from workbench.core.labels import LABELS, convert_labels, get_column
from workbench.core.provenance import get_provenance
from workbench.data.datasets import LAYOUTS, PLAIN, guess_layout
from workbench.data.layouts import PATTERN_FIELDS, Labels, Layout
from workbench.data.partition import Partition, apply_partition, read_partition
from workbench.retrieval.embeddings import embeddings, validate_embeddings

FEATURE_NAMES = ("embeddings", "embedding", "features", "feats")
LABEL_ALIASES = {
    "subject": ("subject", "subjects", "labels", "label", "identity", "pid", "pids", "id", "ids"),
    "condition": ("condition", "conditions"),
    "take": ("take", "takes"),
    "view": ("view", "views"),
    "camera": ("camera", "cameras", "camid", "camids"),
    "role": ("role", "roles"),
    "type": ("type", "types"),
}
Columns = dict[str, NDArray[Any]]


def _find_label_columns(column_names: Collection[str], path: Path) -> dict[str, str]:
    """Map each label to the column that holds it."""
    normalized = {name.strip().lower(): name for name in column_names}
    matches = {
        label: [normalized[alias] for alias in aliases if alias in normalized]
        for label, aliases in LABEL_ALIASES.items()
    }
    if not matches["subject"]:
        raise WorkbenchError(
            f"{path} has no 'subject' or 'labels' entry, only {format_items(map(repr, column_names))}. "
            "Add one; a table names its columns in the first row."
        )
    return {label: names[0] for label, names in matches.items() if names}


def read_npz(path: Path) -> tuple[NDArray[Any], Columns]:
    """Return the features and label columns of a NumPy archive."""
    try:
        with np.load(path) as file:
            arrays = dict(file)
    except (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile) as error:
        if "pickle" in str(error):
            raise WorkbenchError(
                f"{path} holds Python objects, or is not a NumPy file, so it was refused and nothing in it was run. "
                "Save the labels as string arrays, with np.array(labels, dtype=str)."
            ) from error
        raise make_corrupt_file_error(path, error) from error
    name = next((name for name in FEATURE_NAMES if name in arrays), None)
    if name is None:
        raise WorkbenchError(f"{path} has no 'embeddings' or 'features' array, only {format_items(arrays)}. Rename it.")
    return arrays[name], {label: arrays[column] for label, column in _find_label_columns(arrays, path).items()}


def read_table(path: Path) -> tuple[NDArray[Any], Columns]:
    """Return the features and label columns of a CSV file. Every numeric column that is not a label is a feature."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            header = file.readline()
        separator = max(",;\t", key=header.count)
        # pandas only warns of a row that is longer than the header, and drops its last cells.
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            table = pd.read_csv(path, sep=separator, dtype=str, na_filter=False, skipinitialspace=True, index_col=False)
    except (ValueError, OSError, pd.errors.ParserWarning) as error:
        raise WorkbenchError(
            f"{path} cannot be read as a table ({str(error).strip()}). "
            "Save it as UTF-8 CSV, with a name for every column in the first row."
        ) from error
    table = table[(table != "").any(axis=1)]
    label_columns = _find_label_columns(table.columns, path)
    reserved = {alias for aliases in LABEL_ALIASES.values() for alias in aliases} | {"sequence", "index", "frames", ""}
    features = {}
    for column in natsorted(table.columns):  # so that files with reordered columns agree
        if column.strip().lower() in reserved or column.startswith("Unnamed: "):
            continue
        text = table[column].str.replace(",", ".") if separator == ";" else table[column]
        values = pd.to_numeric(text, errors="coerce")
        if values.notna().all():
            features[column] = values
        elif values.notna().any() or text.str.fullmatch(r"[-+\d.,eE ]+").any():
            row = values.index[values.isna()][0]
            raise WorkbenchError(
                f"{path}, data row {row + 1}: {table[column][row]!r} in column {column!r} is not a number. "
                "Correct or remove that row; the decimal separator is a point."
            )
    if not features:
        raise WorkbenchError(f"{path} has no numeric columns besides its labels. Give each feature its own column.")
    labels = {label: table[column].str.strip().to_numpy(str) for label, column in label_columns.items()}
    return pd.DataFrame(features).to_numpy(), labels


def _parse_opengait_labels(subjects: list[str], types: list[str], views: list[str]) -> tuple[list[Labels], Layout]:
    """OpenGait's three labels are the directories of a path, so the data sets' layouts can parse them."""
    locations = [("/".join(labels), "") for labels in zip(subjects, types, views, strict=True)]
    layout = guess_layout(locations)
    rows = []
    for location, subject, sequence_type, view in zip(locations, subjects, types, views, strict=True):
        match = re.fullmatch(r"([A-Za-z]+)-(\d+)", sequence_type)
        generic = {"condition": match[1], "take": match[2]} if match else {"condition": sequence_type}
        rows.append(layout.parse_labels(*location) or {"subject": subject, "view": view, **generic})
    return rows, layout


def _list_rows(columns: Mapping[str, list[str]]) -> list[Labels]:
    return [dict(zip(columns, labels, strict=True)) for labels in zip(*columns.values(), strict=True)]


def load_features(path: Path, partition: Partition | None, **names: str) -> xr.DataArray:
    """Read features as embeddings. ``names`` holds the ``model`` and ``dataset`` that the user passed."""
    values, columns = read_npz(path) if path.suffix.lower() == ".npz" else read_table(path)
    if values.ndim not in (2, 3) or not len(values):
        raise WorkbenchError(f"{path} holds features of shape {values.shape}. Expected (N, D) or (N, channel, part).")
    labels = {label: convert_labels(label, column, len(values)).tolist() for label, column in columns.items()}
    types, layout = labels.pop("type", None), PLAIN
    rows = _list_rows(labels)
    if types is not None:
        parsed, layout = _parse_opengait_labels(labels["subject"], types, labels.get("view", [""] * len(values)))
        rows = [row | parsed_row for row, parsed_row in zip(rows, parsed, strict=True)]
    dataset = layout.identify_dataset(rows, is_guessed=True)
    options: dict[str, Any] = {"protocol": layout.protocol_name, "dataset": dataset or ""} | names
    options |= {
        name: [row.get(name, "") for row in rows] for name in PATTERN_FIELDS if any(name in row for row in rows)
    }
    features = embeddings(values, dims=("sequence", "channel", "part"), **options)
    if dataset and layout.split:
        features = features.assign_coords(split=("sequence", np.array([layout.split(row) for row in rows])))
    return features if partition is None else with_partition(features, partition)


def with_partition(features: xr.DataArray, partition: Partition) -> xr.DataArray:
    """Return the embeddings with the partition's ``split``, and its ``role`` where it lists probes."""
    features = validate_embeddings(features, "The embeddings that partition= applies to")
    rows = _list_rows(
        {name: get_column(features, name).tolist() for name in (*LABELS, "role") if name in features.coords}
    )
    protocol = get_provenance(features).protocol
    layout = next(
        (layout for layout in LAYOUTS.values() if layout.standard and layout.protocol_name == protocol), PLAIN
    )
    keys = ["-".join(filter(None, (row[name] for name in layout.partition_key))) for row in rows]
    apply_partition(read_partition(partition), rows, keys)
    names = [name for name in ("split", "role") if name in rows[0]]
    return features.assign_coords({name: ("sequence", np.array([row[name] for row in rows])) for name in names})
