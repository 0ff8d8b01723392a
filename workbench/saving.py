"""``wb.save`` and ``wb.load``: dispatch on an object's type, or on a file's kind, to the code that owns it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import xarray as xr

from workbench.analysis.tables import Table
from workbench.analysis.trace import Trace, restore_trace
from workbench.core.errors import WorkbenchError
from workbench.core.files import PathLike, convert_to_path, make_read_error, resolve_existing_path
from workbench.core.netcdf import load_into_memory, open_netcdf, write_netcdf
from workbench.core.serialization import read_tensors
from workbench.data.partition import Partition
from workbench.data.sources import get_file_kind
from workbench.data.store import FILE_NAME, is_store
from workbench.data.walks import Walks
from workbench.models import serialization as model_files
from workbench.models.model import Model
from workbench.openset.fitting import restore_rejector
from workbench.openset.gallery import Gallery, restore_gallery
from workbench.openset.rejector import Rejector
from workbench.retrieval.embeddings import restore_result
from workbench.retrieval.importers import load_features, with_partition
from workbench.training.run import Run
from workbench.training.run_directory import RunDirectory

FEATURE_SUFFIXES = (".npz", ".csv", ".tsv", ".txt")
CHECKPOINT_SUFFIXES = (".pt", ".pth")
OTHER_FORMAT_SUFFIXES = (".tex", ".pdf", ".svg", ".png", ".html", ".json", ".xlsx")

# By the kind in a file's header. Each takes the header, and the file's tensors or Dataset.
RESTORE_FUNCTIONS: dict[str, Callable[[Mapping[str, Any], Any], object]] = {
    "model": model_files.restore_model,
    "rejector": restore_rejector,
    "gallery": restore_gallery,
    "trace": restore_trace,
    "array": lambda header, content: restore_result(load_into_memory(content)["values"].rename(header["name"])),
    "result": lambda header, content: restore_result(load_into_memory(content)),
}


def save(item: object, path: PathLike, *, overwrite: bool = False) -> Path:
    """Write an object that ``wb.load`` reopens, or a table. The file appears complete or not at all.

    Parameters
    ----------
    item
        A result or trace (netCDF), a model, rejector or gallery (safetensors), walks (a store's directory), or a
        ``wb.table`` (CSV or LaTeX, by the suffix of ``path``).
    path
        The output path. A symlink is followed.
    overwrite
        Replace an existing file, keeping its mode.

    Returns
    -------
    The path.

    Examples
    --------
    >>> embeddings = wb.embeddings([[0, 1], [2, 3]], subject=["ann", "bob"])
    >>> wb.save(embeddings, "embeddings.nc").name
    'embeddings.nc'
    """
    suffix, type_name = convert_to_path(path).suffix.lower(), type(item).__name__
    if isinstance(item, Table) and suffix in (".csv", ".tex"):
        (item.to_csv if suffix == ".csv" else item.to_latex)(path, overwrite=overwrite)
        return convert_to_path(path)
    if suffix in (*FEATURE_SUFFIXES, *CHECKPOINT_SUFFIXES, *OTHER_FORMAT_SUFFIXES):
        raise WorkbenchError(
            f"A {type_name} is not written as {suffix}. Use .nc for results and traces, .safetensors for models, "
            "rejectors and galleries, and .csv or .tex for a wb.table. Save figures with wb.plot.save."
        )
    match item:
        case xr.DataArray() if "values" in item.coords:
            raise WorkbenchError("The coordinate name 'values' is reserved in saved arrays. Rename that coordinate.")
        case xr.DataArray():
            return write_netcdf(path, "array", item.to_dataset(name="values"), {"name": item.name}, overwrite)
        case xr.Dataset():
            return write_netcdf(path, "result", item, {}, overwrite)
        case Trace() | Model() | Rejector() | Gallery() | Walks():
            return item.save(path, overwrite=overwrite)
        case Run():
            raise WorkbenchError(
                f"This run is on disk already, in {item.path}. Copy that directory, or save run.model."
            )
    raise WorkbenchError(f"Cannot save a {type_name}. Save figures with wb.plot.save, and tables as .csv or .tex.")


def _restore(path: Path, header: Mapping[str, Any], content: object) -> object:
    if header["kind"] not in RESTORE_FUNCTIONS:
        raise WorkbenchError(f"{path} is a part of a training run. Open the run's directory instead.")
    return RESTORE_FUNCTIONS[header["kind"]](header, content)


def _open_path(path: Path) -> Any:
    if path.name == FILE_NAME:
        return Walks.open(path.parent)
    if path.is_dir():
        if RunDirectory(path).record_file.exists():
            return Run(path)
        if is_store(path):
            return Walks.open(path)
        raise WorkbenchError(f"{path} is not a training run or a prepared store. Read silhouettes with wb.data.load.")
    if model_files.is_safetensors(path):
        return _restore(path, *read_tensors(path))
    if path.suffix.lower() in CHECKPOINT_SUFFIXES:
        return model_files.load(path)
    if get_file_kind(path.name):
        raise WorkbenchError(f"{path} is not a saved result. Read silhouettes and videos with wb.data.load.")
    with open_netcdf(path) as (header, content):
        return _restore(path, header, content)


def load(
    path: PathLike, *, partition: Partition | None = None, model: str | None = None, dataset: str | None = None
) -> Any:
    """Open what ``wb.save`` wrote, a run's directory, an OpenGait checkpoint, or features in .npz or CSV.

    Parameters
    ----------
    path
        The file or directory. A saved file whose checksum does not match is refused.
    partition
        For embeddings: OpenGait's JSON file, or its content, with the split and the probes.
    model, dataset
        For imported features: their names, as in ``wb.embeddings``.

    Returns
    -------
    An object of the type that was saved. Imported features are returned as embeddings.

    Examples
    --------
    >>> path = wb.save(wb.embeddings([[0, 1], [2, 3]], subject=["ann", "bob"]), "two.nc")
    >>> wb.load(path).shape
    (2, 1, 2)
    """
    source = resolve_existing_path(path)
    names = {name: value for name, value in {"model": model, "dataset": dataset}.items() if value is not None}
    if source.is_file() and source.suffix.lower() in FEATURE_SUFFIXES:
        return load_features(source, partition, **names)
    if names:
        raise WorkbenchError("model= and dataset= name imported features. A saved result has its own names.")
    try:
        item = _open_path(source)
    except (OSError, KeyError) as error:  # a file of format 1 has no checksum, so damage can surface here
        raise make_read_error(source, error) from error
    return item if partition is None else with_partition(item, partition)
