"""xarray objects in netCDF files, with their attributes preserved exactly.

The checksum follows the end of the HDF5 data, where other netCDF readers ignore it. It is verified before HDF5 parses
anything, because HDF5 can crash or hang on damaged metadata.
"""

import io
import json
import signal
import threading
from collections.abc import Buffer, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.files import (
    PathLike,
    compute_checksum,
    convert_to_path,
    decode_header,
    encode_header,
    make_corrupt_file_error,
    make_read_error,
    write_atomically,
)

MAX_METADATA_RECORD_BYTES = 1 << 22
MAX_LABEL_LENGTH = 64
CHUNK_BYTES = 1 << 20
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class _DeferredErrorFile(io.FileIO):
    """A file that stores a write error in ``error``, because HDF5 can crash the process if a write raises."""

    error: OSError | None = None
    _unwritten: tuple[tuple[int, bytes], ...] = ()  # HDF5 reads its metadata records back without validating them

    def write(self, content: Buffer, /) -> int:
        offset, view = self.tell(), memoryview(content).cast("B")
        remaining = view
        try:
            while len(remaining) and not self.error:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.error = error
        if self.error and len(view) <= MAX_METADATA_RECORD_BYTES:
            self._unwritten += ((offset, bytes(view)),)
        return len(view)

    def readinto(self, buffer: Buffer, /) -> int:
        offset, view = self.tell(), memoryview(buffer).cast("B")
        byte_count = super().readinto(view) or 0
        view[byte_count:] = bytes(len(view) - byte_count)
        for record_offset, record in self._unwritten:
            start, end = max(record_offset, offset), min(record_offset + len(record), offset + len(view))
            if start < end:
                view[start - offset : end - offset] = record[start - record_offset : end - record_offset]
        return len(view) if self.error else byte_count

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = error
            return 0


@contextmanager
def _defer_signals() -> Iterator[None]:
    """Run the Python handlers of SIGINT and SIGTERM on exit. Inside HDF5, an exception crashes it or is discarded."""
    received: list[int] = []

    def raise_received_signals() -> None:
        for signal_number in received:
            signal.raise_signal(signal_number)

    with ExitStack() as stack:
        stack.callback(raise_received_signals)
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            handler = signal.getsignal(signal_number)
            if callable(handler) and threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, signal_number, handler)
                signal.signal(signal_number, lambda number, frame: received.append(number))
        yield


def _compute_file_checksum(file: BinaryIO, byte_count: int) -> bytes:
    """Return the checksum of the first ``byte_count`` bytes, and leave the file positioned after them."""
    file.seek(0)
    chunks = (file.read(min(CHUNK_BYTES, byte_count - offset)) for offset in range(0, byte_count, CHUNK_BYTES))
    return compute_checksum(chunks).encode()


def _verify_file_checksum(path: Path) -> bool:
    """Raise if the file is truncated or its checksum is wrong. Return whether it has a checksum."""
    with path.open("rb") as file:
        superblock = file.read(48)
        if len(superblock) < 48 or not superblock.startswith(HDF5_SIGNATURE):
            raise make_corrupt_file_error(path, "no netCDF signature")
        offset = 40 if superblock[8] == 0 else 28  # of the end-of-file address, by superblock version
        data_size, file_size = int.from_bytes(superblock[offset : offset + 8], "little"), path.stat().st_size
        if data_size == file_size:
            return False
        if data_size > file_size or _compute_file_checksum(file, data_size) != file.read(16):
            raise make_corrupt_file_error(path, "checksum mismatch")
    return True


def _convert_to_json(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise WorkbenchError(f"An attribute of type {type(value).__name__} cannot be saved. Convert it to str first.")


def _is_long_text(variable: xr.Variable) -> bool:
    """Return whether these are str objects too long to repeat on each row, such as a result's provenance."""
    if variable.dtype != object or pd.api.types.infer_dtype(variable.values.ravel(), skipna=False) != "string":
        return False
    return max(map(len, variable.values.flat), default=0) > MAX_LABEL_LENGTH


def _convert_to_numpy(name: object, variable: xr.Variable) -> xr.Variable:
    """Return a variable of Python objects as strings, dates or numbers, or raise if its values would change."""
    if isinstance(variable.dtype, pd.DatetimeTZDtype):
        raise WorkbenchError(f"{name!r} has a time zone, which netCDF cannot store. Convert it to UTC or str first.")
    values = np.asarray(variable.values, object)
    inferred_type = pd.api.types.infer_dtype(values.ravel(), skipna=False)
    dtypes = {"string": "U", "empty": "U", "date": "M8[s]", "integer": "i8", "floating": "f8", "boolean": "?"}
    if inferred_type == "datetime" and not any(value.tzinfo for value in values.flat):
        dtypes["datetime"] = "M8[us]"
    if inferred_type not in dtypes:
        raise WorkbenchError(
            f"{name!r} has dtype {variable.dtype} ({inferred_type} values), which netCDF cannot store. "
            "Convert it with .astype(str) first."
        )
    return xr.Variable(variable.dims, values.astype(dtypes[inferred_type]))


def _encode_dataset(content: xr.Dataset) -> tuple[xr.Dataset, dict[str, Any]]:
    """Split a Dataset into what netCDF can store, and header fields that restore the rest."""
    multi_indexes = {
        name: list(index.names)
        for name, index in content.indexes.items()
        if name in content.dims and isinstance(index, pd.MultiIndex)
    }
    content = content.reset_index(list(multi_indexes))
    names = dict.fromkeys([*content.variables, *content.dims])
    if invalid_names := [name for name in names if not isinstance(name, str)]:
        raise WorkbenchError(f"The name {invalid_names[0]!r} cannot be saved. Rename it to a str first.")
    # "/" separates HDF5 groups, and a space separates the names in netCDF's list of coordinates.
    aliases = {name: f"variable_{index}" for index, name in enumerate(names) if not str(name).isidentifier()}
    dictionaries: dict[Hashable, list[str]] = {}
    converted = {}
    for name, variable in content.variables.items():
        if _is_long_text(variable):
            codes, texts = pd.factorize(variable.values.ravel())
            converted[name], dictionaries[name] = xr.Variable(variable.dims, codes.reshape(variable.shape)), list(texts)
        elif not isinstance(variable.dtype, np.dtype) or variable.dtype.kind in "OT":
            converted[name] = _convert_to_numpy(name, variable)
    fields = {
        "attrs": content.attrs,  # netCDF attributes cannot hold None, bool or dict
        "variable_attrs": {name: variable.attrs for name, variable in content.variables.items() if variable.attrs},
        "aliases": aliases,
        "multi_indexes": multi_indexes,
        "dictionaries": dictionaries,
    }
    content = content.assign(converted).drop_encoding().drop_attrs().rename(aliases)
    return content, json.loads(json.dumps(fields, default=_convert_to_json))


def write_netcdf(path: PathLike, kind: str, content: xr.Dataset, header: Mapping[str, Any], overwrite: bool) -> Path:
    """Write ``content`` atomically, with a header of this ``kind`` and a checksum, and return the path."""
    with write_atomically(path, overwrite=overwrite) as temporary_path:
        with _defer_signals(), _DeferredErrorFile(temporary_path, "w+") as file:
            try:
                encoded, fields = _encode_dataset(content)
                encoded.attrs["workbench"] = encode_header(kind, {**header, **fields})
                encoded.to_netcdf(file, engine="h5netcdf")
            except (ValueError, TypeError, OverflowError, NotImplementedError) as error:
                raise WorkbenchError(
                    f"{path} cannot be written as netCDF ({error}). Convert that value to a number or str first."
                ) from error
            finally:
                if file.error:  # any exception from HDF5 is a consequence of this one
                    raise file.error
        with temporary_path.open("rb+") as written_file:
            written_file.write(_compute_file_checksum(written_file, temporary_path.stat().st_size))
    return convert_to_path(path)


def load_into_memory(content: xr.Dataset) -> xr.Dataset:
    """Return the Dataset with its values in memory, and text as NumPy strings, as it was when saved."""
    with _defer_signals():
        content = content.load().drop_encoding()
    multi_index_names = [name for name, index in content.indexes.items() if isinstance(index, pd.MultiIndex)]
    text = {
        name: variable.astype(str)
        for name, variable in content.variables.items()
        if variable.dtype.kind == "O" and name not in multi_index_names and not _is_long_text(variable)
    }
    return content.assign(text)


@contextmanager
def open_netcdf(path: Path) -> Iterator[tuple[dict[str, Any], xr.Dataset]]:
    """Yield the header, and the Dataset with its values still on disk."""
    with ExitStack() as stack:
        try:
            has_checksum = _verify_file_checksum(path)
            with _defer_signals():
                dataset = stack.enter_context(xr.open_dataset(path, engine="h5netcdf", cache=False))
        except (OSError, ValueError, KeyError, RuntimeError) as error:
            raise make_read_error(path, error) from error
        header = decode_header(dataset.attrs.get("workbench", ""), path)
        if not has_checksum and header["format"] != 1:
            raise make_corrupt_file_error(path, "no checksum; another program may have rewritten it")
        content = dataset.copy().rename({alias: name for name, alias in header.get("aliases", {}).items()})
        for name, texts in header.get("dictionaries", {}).items():
            content[name] = (content[name].dims, np.array(texts, object)[content[name].values, ...])
        content.attrs = header["attrs"]
        for name, attributes in header["variable_attrs"].items():
            content[name].attrs.update(attributes)
        yield header, content.set_index(header.get("multi_indexes", {}))
