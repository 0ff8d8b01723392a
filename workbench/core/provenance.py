"""The model, data and caveats behind a result.

A result stores its ``Provenance`` as JSON in a ``provenance`` coordinate, because xarray keeps coordinates through
selection, concatenation and re-wrapping, where it drops attributes or keeps only the first operand's. The attributes
are a readable copy.
"""

import dataclasses
import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from functools import cached_property, lru_cache
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.levels import Level
from workbench.core.validation import validate_choice

DEFAULT_PREPARATION = "clean=True"
DEFAULT_DISTANCE_METRIC = "euclidean"
ORIGIN_DESCRIPTIONS = {
    "real": "measured on real data",
    "synthetic": "measured on synthetic data",
    "imported": "measured on imported features",
    "mixed": "measured on data of mixed origin",
    "unknown": "measured on data of unknown origin",
}
# Weights that were not trained at the result's settings.
REPORTED_LEVELS = (Level.UNTRAINED, Level.HEAD_REFITTED, Level.AS_TRAINED)
# These attributes are present even when they are empty.
REQUIRED_ATTRIBUTES = ("dataset", "protocol", "origin", "model", "fingerprint")
SEPARATORS = {"departures": "; ", "warning": "\n"}
DEFAULT_SEPARATOR = " + "


class ResultType(StrEnum):
    """The call that produced a result. The values are stored in files."""

    EMBEDDINGS = "embeddings"
    SCORES = "scores"
    SEARCHES = "searches"
    NEIGHBORS = "neighbors"
    SWEEP = "sweep"
    LENGTHS = "lengths"
    ABLATION = "ablation"
    BENCHMARK = "benchmark"
    ANSWERS = "answers"
    PROMPTS = "prompts"
    PROMPT_INFORMATION = "prompt_information"
    ATTENTION = "attention"
    ATTRIBUTION = "attribution"
    PROJECTION = "projection"
    HISTORY = "history"


@dataclasses.dataclass(frozen=True)
class Provenance:
    """What is known of a result's origin. An empty field means that nothing is known.

    ``warning`` holds one caveat on each line. ``test_set`` names the published data set whose whole test set was
    scored under its own protocol.
    """

    result_type: str = ""
    dataset: str = ""
    layout: str = ""
    protocol: str = ""
    origin: str = "unknown"
    preparation: str = ""
    model: str = ""
    fingerprint: str = ""
    code: str = ""
    level: str = ""
    window: int | None = None
    k: int | None = None
    precision: str = ""
    departures: str = ""
    distance_metric: str = ""
    training_subjects: int | None = None
    test_set: str = ""
    warning: str = ""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, np.generic):
                value = value.item()
            if not isinstance(value, field.type):  # type: ignore[arg-type]
                raise WorkbenchError(f"The attribute {field.name}={value!r} must have type {field.type}.")
            # NumPy scalars and enum members are stored as plain values, which JSON and netCDF accept.
            object.__setattr__(self, field.name, str(value) if isinstance(value, str) else value)
        validate_choice("origin", self.origin, ORIGIN_DESCRIPTIONS)
        if self.result_type:
            validate_choice("result_type", self.result_type, list(ResultType))

    @classmethod
    def from_attrs(cls, attrs: Mapping[Any, Any]) -> Self:
        """Read the fields from a mapping, ignoring its other keys."""
        return cls(**_select_fields(attrs))

    @classmethod
    def merge(cls, records: Iterable[Self]) -> Self:
        """Combine the records of a result's inputs. Text that differs is joined, so no caveat is lost."""
        first, *others = dict.fromkeys(records)
        if not others:
            return first
        merged: dict[str, Any] = {}
        for name in FIELD_NAMES:
            values = list(dict.fromkeys(getattr(record, name) for record in (first, *others)))
            if len(values) == 1:
                merged[name] = values[0]
            elif name == "origin":
                merged[name] = "mixed"
            elif name == "training_subjects":
                merged[name] = max(value or 0 for value in values)
            elif name not in ("result_type", "window", "k", "test_set"):
                separator = SEPARATORS.get(name, DEFAULT_SEPARATOR)
                items = (item for value in values for item in value.split(separator) if item)
                merged[name] = separator.join(dict.fromkeys(items))
        return cls(**merged)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these fields changed."""
        if all(getattr(self, name) == value for name, value in changes.items()):
            return self
        return dataclasses.replace(self, **changes)

    def with_caveats(self, *caveats: str) -> Self:
        """Return a copy with the non-empty ``caveats`` added to ``warning``."""
        lines = dict.fromkeys(filter(None, [*self.warning.splitlines(), *caveats]))
        return self.replace(warning="\n".join(lines))

    @cached_property
    def _populated_fields(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in FIELD_NAMES}
        populated = {
            name: value for name, value in values.items() if value not in ("", None) or name in REQUIRED_ATTRIBUTES
        }
        if self.k is not None:
            populated["window"] = self.window  # None is a setting here: attention without a mask
        return populated

    @cached_property
    def json(self) -> str:
        return json.dumps(self._populated_fields)

    def replace_attrs(self, attrs: Mapping[Any, Any]) -> dict[str, Any]:
        """Return ``attrs`` with its provenance fields replaced by this record's."""
        unrelated = {name: value for name, value in attrs.items() if name not in FIELD_NAMES}
        return unrelated | self._populated_fields | {"provenance_id": _compute_id(self.json)}

    def attach[Result: (xr.DataArray, xr.Dataset)](self, result: Result, result_type: ResultType) -> Result:
        """Return ``result`` with this record in its attributes and in its ``provenance`` coordinate."""
        record = self.replace(result_type=result_type)
        dims = ("sequence",) if "sequence" in result.dims else ()
        # With the object dtype, every row refers to one string.
        column = np.empty([result.sizes[dim] for dim in dims], object)
        column[...] = record.json
        result = result.assign_coords(provenance=(dims, column))
        result.attrs = record.replace_attrs(result.attrs)
        return result

    def list_caveats(self) -> list[str]:
        """Return the origin, followed by everything that qualifies the result's numbers."""
        caveats = [ORIGIN_DESCRIPTIONS[self.origin]]
        caveats += [level.description for level in REPORTED_LEVELS if level in self.level.split(DEFAULT_SEPARATOR)]
        if self.preparation not in ("", DEFAULT_PREPARATION):
            caveats.append(f"prepared with {self.preparation}")
        if self.distance_metric not in ("", DEFAULT_DISTANCE_METRIC):
            caveats.append(f"{self.distance_metric} distance")
        if self.departures:
            caveats.append(f"departures: {self.departures}")
        return caveats + self.warning.splitlines()


FIELD_NAMES = tuple(field.name for field in dataclasses.fields(Provenance))


def _select_fields(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    fields = {name: attrs[name] for name in FIELD_NAMES if name in attrs}
    for name in ("window", "k"):  # a user's network may give these names to settings of another type
        if not isinstance(fields.get(name), Integral | None):
            del fields[name]
    return fields


def _compute_id(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


@lru_cache(256)
def parse_record(text: str) -> Provenance:
    try:
        return Provenance.from_attrs(json.loads(text))
    except (ValueError, TypeError) as error:
        raise WorkbenchError(
            f"The provenance coordinate holds {text!r}, which is not a provenance record. Compute the result again."
        ) from error


def read_records(result: xr.DataArray | xr.Dataset) -> dict[str, Provenance]:
    """Map each distinct value of the ``provenance`` coordinate to its record.

    ``provenance_id`` identifies the record that the attributes were copied from. Where they differ from that record
    they were assigned on purpose, and apply. They never apply to other records, which arrive through ``xr.concat``.
    """
    records = {}
    if "provenance" in result.coords:
        for text in pd.unique(result.coords.variables["provenance"].values.ravel()):
            record = parse_record(text)
            is_source = result.attrs.get("provenance_id") == _compute_id(text)
            records[text] = record.replace(**_select_fields(result.attrs)) if is_source else record
    return records


def list_records(result: xr.DataArray | xr.Dataset) -> list[Provenance]:
    """Return the distinct records of a result. Without the coordinate, its attributes are the only record."""
    return list(read_records(result).values()) or [Provenance.from_attrs(result.attrs)]


def get_provenance(result: xr.DataArray | xr.Dataset) -> Provenance:
    """Return the merged record of a result, or of a ``Walks.index``."""
    record = Provenance.merge(list_records(result))
    if "dataset" in result.coords and result.coords.variables["dataset"].size:
        names = pd.unique(result.coords.variables["dataset"].values.ravel())
        record = record.replace(dataset=DEFAULT_SEPARATOR.join(sorted(filter(None, map(str, names)))))
    return record


def get_result_type(result: object) -> ResultType | None:
    """Return the type of a result, or None for any other object."""
    if not isinstance(result, xr.DataArray | xr.Dataset):
        return None
    name = Provenance.merge(list_records(result)).result_type
    return ResultType(name) if name else None


def list_caveats(*results: xr.DataArray | xr.Dataset) -> list[str]:
    """Return the distinct origins, departures and caveats of these results, for tables, LaTeX and captions."""
    records = [record for result in results for record in list_records(result)]
    return list(dict.fromkeys(caveat for record in records for caveat in record.list_caveats()))


def concat_results(results: Sequence[xr.Dataset], dim: str, result_type: ResultType | None = None) -> xr.Dataset:
    """Stack results along a new dimension, keeping each one's record. The attributes hold the merged record."""
    changes = {"result_type": result_type} if result_type else {}
    parts, records = [], list[Provenance]()
    for result in results:
        updated = {text: record.replace(**changes) for text, record in read_records(result).items()}
        records += updated.values()
        parts.append(write_records(result, updated))
    stacked = xr.concat(
        parts,
        dim,
        data_vars="all",
        coords=["provenance"],
        compat="equals",
        join="outer",
        combine_attrs="drop_conflicts",
    )
    stacked.attrs = Provenance.merge(records).replace_attrs(stacked.attrs)
    return stacked


def write_records[Result: (xr.DataArray, xr.Dataset)](result: Result, records: Mapping[str, Provenance]) -> Result:
    """Replace each value of the ``provenance`` coordinate with the record that ``records`` maps it to."""
    variable = result.coords.variables["provenance"]
    if variable.dtype == object and all(text == record.json for text, record in records.items()):
        return result
    column = np.array([records[text].json for text in variable.values.flat], object).reshape(variable.shape)
    return result.assign_coords(provenance=(variable.dims, column))


# Format 1 stored no result type. Each type had a variable, dimension or array name that no earlier entry here has.
FORMAT_1_MARKERS = {
    "embedding": ResultType.EMBEDDINGS,
    "channel": ResultType.EMBEDDINGS,
    "accepted": ResultType.ANSWERS,
    "accuracy": ResultType.BENCHMARK,
    "variant": ResultType.ABLATION,
    "query": ResultType.ATTENTION,
    "mask": ResultType.LENGTHS,
    "headline": ResultType.SWEEP,
    "mean_rank1": ResultType.SCORES,
    "chosen": ResultType.PROMPTS,
    "nearest": ResultType.NEIGHBORS,
    "information": ResultType.PROMPT_INFORMATION,
    "projection": ResultType.PROJECTION,
    "height": ResultType.ATTRIBUTION,
    "step": ResultType.HISTORY,
}


def infer_format_1_type(result: xr.DataArray | xr.Dataset) -> ResultType | None:
    """Return the type of a result that was saved without one."""
    names = {*result.dims, *result.coords, *(result.data_vars if isinstance(result, xr.Dataset) else [result.name])}
    return next((result_type for marker, result_type in FORMAT_1_MARKERS.items() if marker in names), None)
