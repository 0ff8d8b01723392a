"""A source divided into units of work."""

import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from workbench.core.files import create_scratch_directory, translate_write_errors
from workbench.data.filesystem import (
    Directory,
    Entry,
    Tree,
    ZipArchive,
    extract_tar,
    join_path,
    make_unsupported_archive_error,
)
from workbench.data.limits import validate_file_size
from workbench.data.store import compute_cache_key

SUFFIXES = {
    "frames": (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".pgm", ".pbm", ".webp"),
    "pickles": (".pkl",),
    "video": (
        *(".3gp", ".asf", ".avi", ".dv", ".flv", ".gif", ".m2ts", ".m4v", ".mkv", ".mov"),
        *(".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv"),
    ),
    "archive": (".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".tgz", ".tzst", ".tar", ".zip", ".7z", ".rar"),
}
DERIVED_IMAGE_SUFFIXES = ("_gei.png", "_flow.png")
MAX_THUMBNAIL_COUNT = 4


def get_file_kind(name: str) -> str | None:
    """Return the key of ``SUFFIXES`` that matches a file name, or None."""
    lowercase = name.lower()
    if lowercase.endswith(DERIVED_IMAGE_SUFFIXES) or lowercase == "gei.png":
        return None
    return next((kind for kind, suffixes in SUFFIXES.items() if lowercase.endswith(suffixes)), None)


def remove_archive_suffix(path: str) -> str:
    return next(path[: -len(suffix)] for suffix in SUFFIXES["archive"] if path.lower().endswith(suffix))


class UnreadableFileError(OSError):
    """A video or archive cannot be opened. An OSError raised by the caller's segmenter is not of this type."""


@dataclass(frozen=True)
class Unit:
    """One directory of frames or of pickles, one video, one archive, or an empty directory."""

    kind: str
    tree: Tree
    tree_path: str  # relative to the tree
    path: str  # relative to the source
    sample: str  # the name of one of a directory's files
    size: int  # a directory's file count, or a file's byte count
    cache_key: str

    def read_entry(self, entry: Entry) -> bytes:
        """Return the content of one file of this directory."""
        validate_file_size(join_path(self.path, entry.name), entry.size)
        with self.tree.open_file(join_path(self.tree_path, entry.name)) as file:
            return file.read()

    @contextmanager
    def open_as_path(self) -> Iterator[Path]:
        """Yield a readable path on disk for this video or archive."""
        path = self.tree.root / self.tree_path
        if isinstance(self.tree, Directory):
            try:
                self.tree.open_file(self.tree_path).close()
            except OSError as error:
                raise UnreadableFileError(error.errno, error.strerror, str(path)) from error
            yield path
            return
        with create_scratch_directory() as directory:
            copy = directory / path.name
            with translate_write_errors(copy), self.tree.open_file(self.tree_path) as source, copy.open("wb") as target:
                shutil.copyfileobj(source, target)
            yield copy


def make_file_unit(tree: Tree, directory: str, entry: Entry, prefix: str = "") -> Unit:
    path, kind = join_path(prefix, directory, entry.name), get_file_kind(entry.name) or ""
    return Unit(kind, tree, join_path(directory, entry.name), path, "", entry.size, compute_cache_key(path, entry))


def iter_units(tree: Tree, prefix: str = "") -> Iterator[Unit]:
    """Yield the units of ``tree``, with ``prefix`` before their paths."""
    for directory, entries, is_leaf in tree.iter_directories():
        path = join_path(prefix, directory)
        entries_by_kind = defaultdict(list)
        for entry in sorted(entries):
            entries_by_kind[get_file_kind(entry.name)].append(entry)
        videos = entries_by_kind["video"]
        if entries_by_kind["pickles"] or len(entries_by_kind["frames"]) > MAX_THUMBNAIL_COUNT:
            videos = [entry for entry in videos if not entry.name.lower().endswith(".gif")]  # a preview of the sequence
        for kind in ("frames", "pickles"):
            # A few images beside subdirectories or videos are thumbnails, not a sequence.
            group = entries_by_kind[kind]
            if len(group) > MAX_THUMBNAIL_COUNT or (group and is_leaf and not videos):
                yield Unit(kind, tree, directory, path, group[0].name, len(group), compute_cache_key(path, group))
        for entry in videos + entries_by_kind["archive"]:
            yield make_file_unit(tree, directory, entry, prefix)
        if is_leaf and not any(entries_by_kind[kind] for kind in SUFFIXES):
            yield Unit("empty", tree, directory, path, min(entries).name if entries else "", 0, compute_cache_key(path))


@contextmanager
def open_archive(unit: Unit, *, is_root: bool = False) -> Iterator[Iterator[Unit]]:
    """Yield the units of an archive, with the paths that they would have if it were extracted in place."""
    if unit.path.lower().endswith((".7z", ".rar")):
        raise make_unsupported_archive_error(unit.path)
    with ExitStack() as stack:
        archive_path = stack.enter_context(unit.open_as_path())
        tree: Tree
        if unit.path.lower().endswith(".zip"):
            tree = ZipArchive(archive_path, unit.path)
        else:
            tree = Directory(stack.enter_context(create_scratch_directory()))
            extract_tar(archive_path, unit.path, tree.root)
        stem = remove_archive_suffix(unit.path)
        parent, _, name = stem.rpartition("/")
        has_own_directory = all(path.split("/")[0] == name for path, files, _ in tree.iter_directories() if files)
        prefix = parent if has_own_directory else stem
        yield iter_units(tree, "" if is_root else prefix)
