"""Embeddings as labelled arrays, (sequence, part, channel), and the checks that keep two sets comparable."""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from workbench.core.errors import WorkbenchError, format_items
from workbench.core.labels import LABELS, convert_labels, get_column, make_sequence_names, qualify_subjects
from workbench.core.provenance import (
    Provenance,
    ResultType,
    get_provenance,
    infer_format_1_type,
    parse_record,
    read_records,
    write_records,
)
from workbench.models.model import Model
from workbench.retrieval.protocols import get_protocol

DIMS = ("sequence", "part", "channel")
TEXT_LABELS = (*LABELS, "camera", "role", "split", "dataset")
# Columns of a walks index that locate pixels or repeat a name. Results are shared, so they must not carry them.
PRIVATE_COLUMNS = ("path", "store", "source_subject")
MAX_MAGNITUDE = 1e15  # sums of squares of larger values overflow float32


def get_row_coordinates(index: xr.Dataset, model: Model) -> dict[str, Any]:
    """Return the walks' labels, and ``seen``: whether the model trained on the row's subject."""
    columns: dict[str, Any] = {
        "dataset": ("sequence", np.full(index.sizes["sequence"], index.attrs["dataset"])),
        "source_digest": index.variables["digest"],
    }
    labels = {str(name): variable for name, variable in index.variables.items() if name not in PRIVATE_COLUMNS}
    defaults = {name: column for name, column in columns.items() if name not in labels}
    return labels | defaults | {"seen": ("sequence", model.find_training_rows(index))}


def label_embeddings(
    values: NDArray[Any], index: xr.Dataset, model: Model, precision: str, weights_digest: str | None = None
) -> xr.DataArray:
    """Wrap a model's output for the rows of a walks index."""
    attributes = index.attrs | model.get_metadata(weights_digest) | {"precision": precision}
    array = xr.DataArray(values, get_row_coordinates(index, model), DIMS, "embedding", attributes)
    return Provenance.from_attrs(attributes).attach(array, ResultType.EMBEDDINGS)


def embeddings(
    array: Any,
    *,
    subject: ArrayLike,
    condition: ArrayLike | None = None,
    take: ArrayLike | None = None,
    view: ArrayLike | None = None,
    camera: ArrayLike | None = None,
    role: ArrayLike | None = None,
    dims: Sequence[str] | None = None,
    protocol: str = "general",
    model: str = "",
    dataset: str = "",
) -> xr.DataArray:
    """Wrap features from any model as embeddings.

    Parameters
    ----------
    array
        An array or tensor of shape (N, D), or with three axes that ``dims`` names.
    subject, condition, take, view, camera
        One label for each row, or one for all rows. Labels are stored as strings.
    role
        ``"probe"`` or ``"gallery"`` for each row.
    dims
        The order of ``"sequence"``, ``"part"`` and ``"channel"`` in a 3-D array.
    protocol
        The protocol that ``wb.evaluate`` applies.
    model
        The model's name. Embeddings of two named models cannot be mixed.
    dataset
        The data set's name. Subjects of two named data sets are different people.

    Returns
    -------
    A float32 DataArray (sequence, part, channel) with the labels as coordinates.

    Examples
    --------
    >>> features = wb.embeddings([[0, 1], [0, 2], [5, 1], [5, 0]], subject=["a", "a", "b", "b"], take=[1, 2, 1, 2])
    >>> features.shape, features["sequence"].values.tolist()
    ((4, 1, 2), ['a/1', 'a/2', 'b/1', 'b/2'])
    """
    get_protocol(protocol)
    try:
        values = np.array(array.detach().float().cpu().numpy() if hasattr(array, "detach") else array, dtype=np.float32)
    except (ValueError, TypeError) as error:
        raise WorkbenchError(f"array is not a rectangular array of numbers ({error}). Stack its rows first.") from error
    if values.ndim == 2:
        values = values[:, None]
    elif values.ndim == 3 and dims is not None and sorted(dims) == sorted(DIMS):
        values = values.transpose([list(dims).index(name) for name in DIMS])
    else:
        raise WorkbenchError(
            f"array has shape {values.shape} and dims={dims!r}. Pass (N, D), or a 3-D array with its axes named, "
            "such as dims=('sequence', 'channel', 'part') for OpenGait's order."
        )
    labels = {"subject": subject, "condition": condition, "take": take, "view": view, "camera": camera, "role": role}
    coordinates = {
        name: ("sequence", convert_labels(name, column, len(values)))
        for name, column in labels.items()
        if name in LABELS or column is not None
    }
    provenance = Provenance(dataset=dataset, protocol=protocol, origin="imported", model=model, fingerprint=model)
    wrapped = xr.DataArray(values, coordinates, DIMS, "embedding")
    return validate_embeddings(provenance.attach(wrapped, ResultType.EMBEDDINGS), "The features")


def _compute_digests(values: NDArray[Any], names: NDArray[Any]) -> NDArray[np.int64]:
    """Identify rows that have no pixel digest by their values.

    Integer vectors, such as binary codes, can be equal without being copies, so their names are hashed too.
    """
    digests = []
    for row, name in zip(values, names.tolist(), strict=True):
        digest = hashlib.sha256(np.ascontiguousarray(row, np.float32).data)
        if float(row.flat[0]).is_integer() and np.array_equal(row, np.rint(row)):
            digest.update(str(name).encode())
        digests.append(digest.digest()[:8])
    return np.frombuffer(b"".join(digests), "<i8").copy()


def _normalize_coordinates(array: xr.DataArray) -> xr.DataArray:
    """Give every row string labels, a name, a data set and digests."""
    if isinstance(array.indexes.get("sequence"), pd.MultiIndex):
        array = array.reset_index("sequence")
    count = len(array)
    if scalars := {name: variable for name, variable in array.coords.variables.items() if not variable.ndim}:
        array = array.assign_coords(
            {name: scalar.set_dims({"sequence": count}).copy() for name, scalar in scalars.items()}
        )
    variables = array.coords.variables
    columns: dict[str, Any] = {}
    for name in TEXT_LABELS:
        if name in variables and variables[name].dtype.kind != "U":
            columns[name] = convert_labels(name, variables[name].values, count)
    if "sequence" not in variables:
        labels = {name: columns.get(name, variables[name].values).tolist() for name in LABELS}
        columns["sequence"] = np.array(make_sequence_names(labels), str)
    if "digest" not in variables:
        columns["digest"] = _compute_digests(array.values, columns.get("sequence", get_column(array, "sequence")))
    if "source_digest" not in variables:
        columns["source_digest"] = columns.get("digest", get_column(array, "digest"))
    if "direction" in variables and "video" not in variables:  # format 1 recorded a video only as the take's stem
        stems = np.strings.add(np.strings.rpartition(get_column(array, "take").astype(str), ".")[0], ".")
        videos = np.strings.add(get_column(array, "condition").astype(str), stems)
        columns["video"] = np.where(get_column(array, "direction") != "", videos, "")
    # attrs["dataset"] names the rows if they have no name, or if it was assigned after they got theirs.
    records = read_records(array)
    is_renamed = len(records) == 1 and any(
        record.dataset != parse_record(text).dataset for text, record in records.items()
    )
    if "dataset" not in variables or is_renamed:
        columns["dataset"] = np.array([records[text].dataset for text in get_column(array, "provenance")], str)
    return array.assign_coords({name: ("sequence", column) for name, column in columns.items()}) if columns else array


def _separate_subjects(*arrays: xr.DataArray) -> list[xr.DataArray]:
    """Rename subjects so that a label means one person in all of ``arrays``."""
    subjects, datasets, digests = (
        np.concatenate([get_column(array, name) for array in arrays])
        for name in ("subject", "dataset", "source_digest")
    )
    columns = np.split(qualify_subjects(subjects, datasets, digests), np.cumsum([len(array) for array in arrays])[:-1])
    return [array.assign_coords(subject=("sequence", column)) for array, column in zip(arrays, columns, strict=True)]


def list_datasets(array: xr.DataArray) -> list[str]:
    """Return the non-empty data set names of the rows."""
    column = get_column(array, "dataset")
    names = column[:1] if (column == column[0]).all() else np.unique(column)
    return [name for name in names.tolist() if name]


def validate_embeddings(array: object, parameter_name: str = "The embeddings") -> xr.DataArray:
    """Return embeddings with ordered axes, string labels, and attributes that agree with their rows."""
    if not isinstance(array, xr.DataArray) or not {"part", "channel"} <= set(array.dims) <= set(DIMS):
        actual = f"dimensions {array.dims}" if isinstance(array, xr.DataArray) else type(array).__name__
        raise WorkbenchError(
            f"{parameter_name} must be a DataArray {DIMS} from wb.embed, wb.load or wb.embeddings(array, subject=...), "
            f"not {actual}."
        )
    if "sequence" not in array.dims:  # one row, selected with embeddings[0]
        array = array.expand_dims("sequence")
    if array.dims != DIMS:
        array = array.transpose(*DIMS)
    if not array.size:
        raise WorkbenchError(f"{parameter_name} are empty. Check the selection that produced them.")
    missing = [name for name in LABELS if name not in array.coords]
    if "provenance" not in array.coords and "protocol" not in array.attrs:
        missing.append("provenance")
    if missing:
        raise WorkbenchError(
            f"{parameter_name} lack the coordinates {format_items(missing)}. Keep all coordinates, as "
            "embeddings.copy(data=values) does, or wrap the values with wb.embeddings."
        )
    if "provenance" not in array.coords:
        array = get_provenance(array).attach(array, ResultType.EMBEDDINGS)
    records = read_records(array)
    identities = [_get_identity(record, array) for record in records.values()]
    for first, second in combinations(identities, 2):
        validate_same_model(first, second, f"{parameter_name}' rows", "Concatenate embeddings of one model only.")
    array = _normalize_coordinates(array)
    _validate_values(array, parameter_name)
    provenance = get_provenance(array)
    array = write_records(array, records).copy(deep=False)
    array.attrs = provenance.replace_attrs(array.attrs)
    return _separate_subjects(array)[0] if len(list_datasets(array)) > 1 else array


def _validate_values(array: xr.DataArray, parameter_name: str) -> None:
    values = array.values
    if float(values.min()) > -MAX_MAGNITUDE and float(values.max()) < MAX_MAGNITUDE:
        return
    rows = np.flatnonzero(~(np.abs(values).max(axis=(1, 2)).astype(float) < MAX_MAGNITUDE))
    names = get_column(array, "sequence")
    raise WorkbenchError(
        f"{parameter_name} hold NaN, infinity or a magnitude above {MAX_MAGNITUDE:g} in rows "
        f"{format_items(f'{row} ({names[row]})' for row in rows)}. Remove or recompute those rows."
    )


def _get_identity(provenance: Provenance, array: xr.DataArray) -> dict[str, Any]:
    attributes = provenance.replace_attrs({})
    identity = {
        name: attributes[name] for name in ("model", "fingerprint", "code", "window", "k") if name in attributes
    }
    return identity | {"shape": list(array.shape[1:])}


def get_model_identity(array: xr.DataArray) -> dict[str, Any]:
    """Return the fields that must agree for two sets of embeddings to be comparable."""
    return _get_identity(get_provenance(array), array)


def validate_same_model(first: Mapping[str, Any], second: Mapping[str, Any], description: str, advice: str) -> None:
    """Raise if two model identities differ in shape, or in a fingerprint or code digest that both have."""

    def format_identity(identity: Mapping[str, Any]) -> str:
        names = [name for name in ("window", "k", "fingerprint", "code", "shape") if name in identity]
        return f"{identity.get('model') or 'unnamed'} ({', '.join(f'{name} {identity[name]}' for name in names)})"

    differs = any(
        first.get(name) and second.get(name) and first[name] != second[name] for name in ("fingerprint", "code")
    )
    if differs or first["shape"] != second["shape"]:
        # The fingerprint changes with window and k, so the starters are recognised by their networks.
        if {first.get("model"), second.get("model")} == {"vpnet-mini", "vpnet-small"}:
            advice += ' The starter of release 0.1.0 is wb.models.load("starter-v1"), '
            advice += 'with wb.openset.starter("starter-v1").'
        raise WorkbenchError(
            f"{description} come from different models: {format_identity(first)} and {format_identity(second)}. "
            f"{advice}"
        )


def validate_pair(probes: xr.DataArray, gallery: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
    """Validate probes and a gallery from one model, and spell their subjects consistently."""
    probes = validate_embeddings(probes, "The probes")
    gallery = validate_embeddings(gallery, "The gallery's embeddings")
    advice = "Call wb.embed on both with one model."
    validate_same_model(get_model_identity(probes), get_model_identity(gallery), "Probes and gallery", advice)
    probe_datasets, gallery_datasets = set(list_datasets(probes)), set(list_datasets(gallery))
    # Sides with no data set in common, such as two directories of one study, are matched by subject name.
    is_qualified = any((np.strings.find(get_column(side, "subject"), ":") > 0).any() for side in (probes, gallery))
    if probe_datasets & gallery_datasets and (is_qualified or probe_datasets != gallery_datasets):
        probes, gallery = _separate_subjects(probes, gallery)
    return probes, gallery


def describe_pair(probes: xr.DataArray, gallery: xr.DataArray) -> Provenance:
    """Return the merged provenance of probes and a gallery, with a caveat if their preparation differs."""
    probe_record, gallery_record = get_provenance(probes), get_provenance(gallery)
    merged = Provenance.merge([probe_record, gallery_record]).replace(protocol=probe_record.protocol)
    preparations = probe_record.preparation, gallery_record.preparation
    if all(preparations) and set(preparations[0].split(" + ")) != set(preparations[1].split(" + ")):
        return merged.with_caveats("probes were prepared with {} and the gallery with {}".format(*preparations))
    return merged


def restore_result[Result: (xr.DataArray, xr.Dataset)](result: Result) -> Result:
    """Complete a result that was read from a file. Format 1 stored no result type and no provenance coordinate."""
    if "provenance" in result.coords:
        return write_records(result, {text: parse_record(text) for text in read_records(result)})
    result_type = infer_format_1_type(result)
    is_workbench_result = "fingerprint" in result.attrs or {"protocol", "origin"} <= set(result.attrs)
    if result_type is None or "result_type" in result.attrs or not is_workbench_result:
        return result
    result = Provenance.from_attrs(result.attrs).attach(result, result_type)
    is_complete = (
        result_type is ResultType.EMBEDDINGS and "sequence" in result.dims and set(LABELS) <= set(result.coords)
    )
    return _normalize_coordinates(result) if is_complete and isinstance(result, xr.DataArray) else result
