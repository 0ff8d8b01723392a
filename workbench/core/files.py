"""Paths, atomic writes, and the versioned header and checksum of every saved file."""

import errno
import glob
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_path

from workbench.core.errors import WorkbenchError

FORMAT_VERSION = 2
PathLike = str | os.PathLike[str]

DISK_FULL_ADVICE = "Free some disk space or choose another directory, then try again."
PERMISSION_ADVICE = "Choose a directory that you can write to."
NO_LOCKS_ADVICE = "This file system does not support file locks. Use a directory on a local disk."
WRITE_ERROR_ADVICE: dict[int | None, str] = {
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT, errno.EFBIG], DISK_FULL_ADVICE),
    **dict.fromkeys([errno.EACCES, errno.EPERM, errno.EROFS], PERMISSION_ADVICE),
    **dict.fromkeys([errno.ENOTDIR, errno.EEXIST], "A component of the path is a file. Choose another path."),
    errno.ENOLCK: NO_LOCKS_ADVICE,
}
# filelock.Timeout is an OSError. Older releases of filelock raise NotImplementedError where flock is missing.
LOCK_ERRORS = (OSError, NotImplementedError)


def get_cache_root() -> Path:
    """Return the user's cache directory, which ``GAIT_WORKBENCH_CACHE`` overrides."""
    return Path(os.environ.get("GAIT_WORKBENCH_CACHE") or user_cache_path("gait-workbench")).expanduser().resolve()


def get_cache_directory(name: str) -> Path:
    """Return a subdirectory of the cache, created with mode 0700 because silhouettes are biometric data."""
    directory = get_cache_root() / name
    with translate_write_errors(directory):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


def get_package_directory(name: str) -> Path:
    """Return ``notebooks`` or ``data_cards``: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def convert_to_path(path: PathLike) -> Path:
    """Return ``path`` as a Path with ``~`` expanded."""
    if not isinstance(path, str | os.PathLike):
        raise WorkbenchError(f"Expected the path of a file or directory, not {type(path).__name__}.")
    return Path(path).expanduser()


def resolve_existing_path(path: PathLike) -> Path:
    """Return the absolute path, with symlinks resolved, of a file or directory that must exist."""
    resolved = convert_to_path(path).resolve()
    try:
        resolved.stat()
    except (FileNotFoundError, NotADirectoryError):
        raise WorkbenchError(
            f"{resolved} does not exist. Check the spelling; relative paths start at {Path.cwd()}."
        ) from None
    except OSError as error:
        raise make_read_error(resolved, error) from error
    return resolved


def validate_output_path(path: PathLike, overwrite: bool) -> Path:
    """Return the path of an output file, which may exist only if ``overwrite`` is true."""
    target = convert_to_path(path)
    if target.is_dir():
        raise WorkbenchError(f"{target} is a directory. Pass the path of a file.")
    if target.exists() and not overwrite:
        raise WorkbenchError(f"{target} already exists. Choose another path, or pass overwrite=True to replace it.")
    return target


def make_corrupt_file_error(path: PathLike, cause: object) -> WorkbenchError:
    """Return the error for a file whose content is invalid."""
    return WorkbenchError(
        f"{path} cannot be read ({cause}). It is truncated, damaged or not a workbench file: "
        "copy it again from its source, or create it again."
    )


def make_read_error(path: PathLike, error: Exception) -> WorkbenchError:
    """Return the error for a failed read: the system's cause if ``error`` has an errno, else invalid content."""
    if isinstance(error, OSError) and error.errno:
        return WorkbenchError(f"Could not read {path}: {os.strerror(error.errno)}. Check its permissions and its disk.")
    return make_corrupt_file_error(path, error)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Raise an OSError as a WorkbenchError, with the advice for its errno."""
    try:
        yield
    except OSError as error:
        cause = str(error.strerror or error).rstrip(".")
        advice = WRITE_ERROR_ADVICE.get(error.errno, "Try again, or choose another path.")
        raise WorkbenchError(f"Could not write {path}: {cause}. Its previous content is unchanged. {advice}") from error


def _get_lock_path(temporary_path: Path) -> Path:
    return temporary_path.with_name(f"{temporary_path.name}.lock")


def _remove_temporary_path(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    for file in (path, _get_lock_path(path)):  # release 0.1 wrote temporary files, not directories
        with suppress(OSError):
            file.unlink()


def remove_stale_temporary_paths(parent: Path, pattern: str = "*") -> None:
    """Remove the temporary paths that match ``pattern`` and whose process has exited, so that they are unlocked."""
    # A lock file alone may be one that its owner has created and not yet locked, so it is no sign of a stale path.
    for path in [match for match in parent.glob(pattern) if match.suffix != ".lock"]:
        with suppress(*LOCK_ERRORS), FileLock(_get_lock_path(path), timeout=0):
            _remove_temporary_path(path)


@contextmanager
def create_temporary_directory(parent: Path, name: str) -> Iterator[Path]:
    """Yield a private directory in ``parent``. After SIGKILL, the next call with the same ``name`` removes it."""
    remove_stale_temporary_paths(parent, f".{glob.escape(name)}.{'[0-9a-f]' * 8}.partial")
    directory = parent / f".{name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        with ExitStack() as stack:
            # Locked before it exists. Where locks are unsupported, no other process can lock and remove it either.
            with suppress(*LOCK_ERRORS):
                stack.enter_context(FileLock(_get_lock_path(directory), timeout=0))
            with translate_write_errors(parent):
                directory.mkdir(mode=0o700)
            yield directory
    finally:
        _remove_temporary_path(directory)


def create_scratch_directory() -> AbstractContextManager[Path]:
    """Return a temporary directory in the cache, as a context manager."""
    return create_temporary_directory(get_cache_directory("scratch"), "scratch")


@contextmanager
def write_atomically(path: PathLike, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which replaces ``path`` once it is complete and flushed to disk.

    A symlink's target is replaced, not the link, and a replaced file keeps its mode and group.
    """
    target = validate_output_path(path, overwrite).resolve()
    with translate_write_errors(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with create_temporary_directory(target.parent, target.name[:56]) as directory:  # names are limited to 255 bytes
            temporary_path = directory / target.name
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            if not overwrite:
                # Unlike a rename, a hard link fails if another writer has created the target in the meantime.
                with suppress(OSError):
                    os.link(temporary_path, target)
                    return
                validate_output_path(target, overwrite)
            elif target.exists():
                with suppress(OSError, AttributeError):  # Windows has no chown
                    os.chown(temporary_path, -1, target.stat().st_gid)
                shutil.copymode(target, temporary_path)
            temporary_path.replace(target)


def write_bytes(path: PathLike, content: bytes | memoryview, *, overwrite: bool = True) -> Path:
    """Write ``content`` atomically, and return the path."""
    with write_atomically(path, overwrite=overwrite) as temporary_path:
        temporary_path.write_bytes(content)
    return convert_to_path(path)


def encode_header(kind: str, content: Mapping[str, Any]) -> str:
    """Return the JSON header of a file: its kind, the format version and ``content``."""
    return json.dumps({"kind": kind, "format": FORMAT_VERSION, **content}, indent=1)


def decode_header(text: str | bytes, path: PathLike, expected_kind: str | None = None) -> dict[str, Any]:
    """Parse the header of the file at ``path``, and check its format version and kind."""
    try:
        header: dict[str, Any] = json.loads(text)
        kind, version = header["kind"], int(header["format"])
    except (ValueError, KeyError, TypeError) as error:
        raise make_corrupt_file_error(path, "no valid header") from error
    if version > FORMAT_VERSION:
        raise WorkbenchError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade gait-workbench to open it."
        )
    if expected_kind is not None and kind != expected_kind:
        raise WorkbenchError(f"{path} holds a {kind}, not a {expected_kind}. Open it with wb.load.")
    return header


def compute_checksum(chunks: Iterable[bytes | memoryview]) -> str:
    """Return the CRC-32 of the concatenated chunks, as 8 hexadecimal digits."""
    checksum = 0
    for chunk in chunks:
        checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"


def verify_checksum(path: PathLike, header: Mapping[str, Any], expected: str | None, actual: str) -> None:
    """Require the checksums to match. Only a file of format 1 may have no ``expected`` checksum."""
    if expected != actual and (expected is not None or header["format"] != 1):
        raise make_corrupt_file_error(path, "checksum mismatch")
