"""Directories and zip files behind one interface, and the extraction of tar files."""

import errno
import os
import tarfile
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple

from workbench.core.errors import WorkbenchError
from workbench.core.files import make_read_error, translate_write_errors
from workbench.data.limits import validate_archive_expansion
from workbench.data.store import FILE_NAME


class Entry(NamedTuple):
    """A file of a tree. Its ``repr`` is hashed into cache keys, so the class and its fields must keep their names."""

    name: str
    size: int
    version: int  # the modification time or CRC


def is_ignored(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini")


def join_path(*parts: str) -> str:
    return "/".join(filter(None, parts))


def _split_member_name(member_name: str, archive_name: str) -> tuple[str, ...]:
    """Return the components of a member's name, which must be a relative path on every operating system."""
    path = PureWindowsPath(member_name)
    if path.anchor or ".." in path.parts:
        raise WorkbenchError(
            f"Archive {archive_name} has member {member_name!r}, which is an absolute path or contains '..', so it was "
            "refused. Download the archive again from its publisher."
        )
    return path.parts


def make_unsupported_archive_error(archive_name: str) -> WorkbenchError:
    return WorkbenchError(
        f"{archive_name} is password-protected, or a .7z or .rar. Unpack it first, then load the directory."
    )


@contextmanager
def translate_archive_errors(archive_name: str, member_name: str = "") -> Iterator[None]:
    """Raise a decompression error as a WorkbenchError. An OSError from the operating system passes through."""
    try:
        yield
    except WorkbenchError:
        raise
    except Exception as error:  # each codec has its own type; gzip and bz2 raise OSError without an errno
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # EINVAL: seek to a damaged offset
            raise
        cause = f"member {member_name}: {error}" if member_name else error
        raise WorkbenchError(
            f"Archive {archive_name} is damaged or truncated ({cause}). Download it again, or extract it yourself."
        ) from error


class Directory:
    def __init__(self, root: Path) -> None:
        self.root = root

    def iter_directories(self) -> Iterator[tuple[str, list[Entry], bool]]:
        """Yield each directory's relative path, its files, and whether it is a leaf. Stores are skipped."""

        def raise_read_error(error: OSError) -> None:
            raise make_read_error(error.filename, error) from error

        visited = set()
        for directory, subdirectories, file_names in os.walk(self.root, followlinks=True, onerror=raise_read_error):
            real_path = os.path.realpath(directory)
            if real_path in visited or FILE_NAME in file_names:
                subdirectories.clear()
                continue
            visited.add(real_path)
            subdirectories[:] = sorted(name for name in subdirectories if not is_ignored(name))
            path = "/".join(Path(directory).relative_to(self.root).parts)
            yield path, self.list_entries(path), not subdirectories

    def list_entries(self, directory: str) -> list[Entry]:
        try:
            with os.scandir(self.root / directory) as files:
                stats = [(file.name, file.stat()) for file in files if file.is_file() and not is_ignored(file.name)]
        except OSError as error:
            raise make_read_error(self.root / directory, error) from error
        return [Entry(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]

    def open_file(self, path: str) -> IO[bytes]:
        return open(f"{self.root}/{path}", "rb", buffering=0)  # noqa: PTH123 (pathlib costs more than decoding a frame)


class ZipArchive:
    def __init__(self, root: Path, name: str) -> None:
        self.root, self.name = root, name
        self._directories: defaultdict[str, list[Entry]] = defaultdict(list)
        self._members: dict[str, zipfile.ZipInfo] = {}
        with translate_archive_errors(name):
            self._archive = zipfile.ZipFile(root)
        members = self._archive.infolist()
        validate_archive_expansion(name, root.stat().st_size, sum(member.file_size for member in members))
        for member in members:
            if member.flag_bits & 1:  # encrypted
                raise make_unsupported_archive_error(name)
            parts = _split_member_name(member.filename, name)
            if not parts or any(map(is_ignored, parts)):
                continue
            if member.is_dir():
                self._directories.setdefault(join_path(*parts), [])
            else:
                self._directories[join_path(*parts[:-1])].append(Entry(parts[-1], member.file_size, member.CRC))
                self._members[join_path(*parts)] = member

    def __reduce__(self) -> tuple[object, ...]:
        return _open_zip_in_worker, (self.root, self.name, self.root.stat().st_mtime_ns)

    def iter_directories(self) -> Iterator[tuple[str, list[Entry], bool]]:
        parents = {path.rpartition("/")[0] for path in self._directories}
        return ((path, entries, path not in parents) for path, entries in self._directories.items())

    def list_entries(self, directory: str) -> list[Entry]:
        return self._directories[directory]

    @contextmanager
    def open_file(self, path: str) -> Iterator[IO[bytes]]:
        with translate_archive_errors(self.name, path), self._archive.open(self._members[path]) as file:
            yield file


@lru_cache(maxsize=1)
def _open_zip_in_worker(root: Path, name: str, version: int) -> ZipArchive:
    return ZipArchive(root, name)


Tree = Directory | ZipArchive


def extract_tar(archive_path: Path, name: str, output_directory: Path) -> None:
    """Extract a tar file with any compression. Devices, and links that point outside it, are skipped."""
    stat, extracted_bytes = archive_path.stat(), 0
    with (
        archive_path.open("rb") as file,
        translate_write_errors(output_directory),
        translate_archive_errors(name),
        tarfile.open(fileobj=file) as tar,
    ):
        for member in tar:
            extracted_bytes += member.size + tarfile.BLOCKSIZE
            validate_archive_expansion(name, stat.st_size, extracted_bytes)
            member.name = "/".join(_split_member_name(member.name, name))
            with suppress(tarfile.AbsoluteLinkError, tarfile.LinkOutsideDestinationError, tarfile.SpecialFileError):
                tar.extract(member, output_directory, set_attrs=False, filter="data")
            if member.isfile():
                # Reproducible archives give all members one fixed time, which would hide changes from the cache.
                os.utime(output_directory / member.name, ns=(0, stat.st_mtime_ns))
        # tarfile treats a damaged or missing header as the end, and a codec verifies its checksum only at its own end.
        if tar.fileobj.tell() < tar.offset + tarfile.BLOCKSIZE:
            raise tarfile.ReadError("no end-of-archive marker")
        while padding := tar.fileobj.read(1 << 20):
            extracted_bytes += len(padding)
            validate_archive_expansion(name, stat.st_size, extracted_bytes)
            if padding.strip(b"\0"):
                raise tarfile.ReadError(f"invalid header at byte {tar.offset}")
