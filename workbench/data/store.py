"""The prepared store: aligned clips, compressed individually, in a SQLite file.

Work is committed one unit at a time (a directory of frames, an archive, a video) under a cache key of its source, so
preparation resumes and repeats only what changed. New units are *pending*, and invisible to readers, until one
transaction publishes them with the catalogue of labels and deletes the obsolete units. A failure before that
transaction leaves the store as it was.
"""

import hashlib
import io
import json
import os
import re
import sqlite3
import threading
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from joblib import Parallel, cpu_count, delayed
from numpy.typing import NDArray

from workbench.core import files
from workbench.core.errors import WorkbenchError
from workbench.core.progress import create_progress_bar
from workbench.core.validation import validate_integer
from workbench.data.alignment import SIZE, Pixels
from workbench.data.records import Packed, ReportRecord, StoredClip

Columns = dict[str, NDArray[Any]]
LabelledClips = Sequence[tuple[StoredClip, dict[str, Any]]]

FILE_NAME = "walks.sqlite"
COMMIT_INTERVAL_SECONDS = 0.5
# Threads start immediately and scale to a few cores; processes take a second to start and scale to all of them.
MIN_UNITS_FOR_PROCESSES = 150
UNIT_TABLES = ("clips", "notes", "previews")
# The tables of format 1, then the migration to format 2. Format 1 cached read errors, valid pickles that it could not
# parse, and videos under keys without the segmenter: renaming those units makes the next load prepare them again.
SCHEMA = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS units (signature TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS clips (
    id INTEGER PRIMARY KEY, unit TEXT, path TEXT, sample TEXT, frames INTEGER, digest INTEGER, extras TEXT);
CREATE TABLE IF NOT EXISTS pixels (digest INTEGER PRIMARY KEY, content BLOB);
CREATE TABLE IF NOT EXISTS notes (unit TEXT, path TEXT, action TEXT, reason TEXT);
CREATE TABLE IF NOT EXISTS previews (unit TEXT, path TEXT, png BLOB);
CREATE TABLE IF NOT EXISTS catalogue (header TEXT, columns BLOB);

CREATE TABLE pending_units (signature TEXT PRIMARY KEY);
ALTER TABLE notes ADD COLUMN code TEXT;
CREATE TEMP TABLE stale AS
    SELECT unit FROM notes WHERE action = 'dropped' AND reason != 'blank frame' UNION SELECT unit FROM previews;
UPDATE units SET signature = signature || '-stale' WHERE signature IN stale;
{"".join(f"UPDATE {table} SET unit = unit || '-stale' WHERE unit IN stale;" for table in UNIT_TABLES)}
COMMIT;
"""
# By SQLite's extended or primary result code. Any other error means that the content is invalid.
ERROR_ADVICE = {
    **dict.fromkeys([sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE], files.DISK_FULL_ADVICE),
    **dict.fromkeys([sqlite3.SQLITE_IOERR_LOCK, sqlite3.SQLITE_IOERR_RDLOCK], files.NO_LOCKS_ADVICE),
    sqlite3.SQLITE_IOERR: "Check the disk that holds it.",
    sqlite3.SQLITE_BUSY: "Another process is writing to it, or its file system does not support locks.",
    sqlite3.SQLITE_CANTOPEN: "Check that it still exists, and its permissions.",
    sqlite3.SQLITE_READONLY: files.PERMISSION_ADVICE,
    sqlite3.SQLITE_PERM: "Check its permissions.",
}


def compute_cache_key(*parts: object) -> str:
    """Hash the ``repr`` of ``parts``. The result names cached stores and data sets, so it must never change."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def is_store(path: Path) -> bool:
    return (path / FILE_NAME).is_file()


def parse_report_record(path: str, action: str, reason: str, code: str | None = None) -> ReportRecord:
    """Return a stored record. Format 1 has no codes, so its code is the reason's first clause without the counts."""
    if not code:
        clause = re.split("[:;]|, as ", re.sub(r" in \d+ frames|\d+ ", "", reason))[0]
        code = "_".join(re.findall(r"\w+", clause))
    return ReportRecord(path, action, reason, code)


def _compute_catalogue_checksum(header: Mapping[str, Any], columns: bytes) -> str:
    fields = {name: value for name, value in header.items() if name not in ("kind", "format", "checksum")}
    return files.compute_checksum([json.dumps(fields).encode(), columns])


class Store:
    """A store's directory. Each process opens its own connection, on first use."""

    def __init__(self, directory: Path, *, create: bool = False) -> None:
        self.directory = directory
        self._mode = "rwc" if create else "rw"
        self._connections: dict[int, tuple[sqlite3.Connection, threading.RLock]] = {}  # by process id
        self._selected_units: set[str] | None = None

    def __reduce__(self) -> tuple[type["Store"], tuple[Path]]:
        return Store, (self.directory,)

    def close(self) -> None:
        if entry := self._connections.pop(os.getpid(), None):
            entry[0].close()

    __del__ = close

    def _make_corrupt_error(self, cause: object) -> WorkbenchError:
        return files.make_corrupt_file_error(self.directory, f"{cause}; delete the directory to prepare it again")

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        """Yield this process's connection under a lock, and raise SQLite's errors as WorkbenchError."""
        try:
            if os.getpid() not in self._connections:
                uri = f"{(self.directory / FILE_NAME).as_uri()}?mode={self._mode}"
                connection = sqlite3.connect(uri, uri=True, check_same_thread=False, timeout=120)
                self._connections.setdefault(os.getpid(), (connection, threading.RLock()))
            connection, lock = self._connections[os.getpid()]
            with lock:
                yield connection
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0)
            if advice := ERROR_ADVICE.get(code) or ERROR_ADVICE.get(code & 0xFF):
                raise WorkbenchError(f"Could not access the store {self.directory}: {error}. {advice}") from error
            raise self._make_corrupt_error(error) from error
        except UnicodeDecodeError as error:  # SQLite quoted a damaged schema in its message
            raise self._make_corrupt_error("malformed schema") from error

    def _query(self, sql: str, *parameters: object) -> list[Any]:
        with self._connect() as connection:
            return connection.execute(sql, parameters).fetchall()

    def _query_units(self, table: str, columns: str) -> list[Any]:
        """Return the rows of the selected units if this is a writer, else those of the published units."""
        if self._selected_units is None:
            return self._query(f"SELECT {columns} FROM {table} WHERE unit IN units")
        sql = f"SELECT {columns} FROM {table} WHERE unit IN (SELECT value FROM json_each(?))"
        return self._query(sql, json.dumps(list(self._selected_units)))

    def get_frames(self, digest: int) -> Pixels:
        rows = self._query("SELECT content FROM pixels WHERE digest = ?", digest)
        if not rows:
            raise WorkbenchError(
                f"The store {self.directory} no longer holds this walk: its source has changed, or the store is "
                "damaged. Call wb.data.load again."
            )
        try:  # zlib verifies its own checksum
            return np.frombuffer(bytearray(zlib.decompress(rows[0][0])), np.uint8).reshape(-1, SIZE, SIZE)
        except (zlib.error, TypeError) as error:
            raise self._make_corrupt_error(error) from error

    def get_clips(self) -> list[StoredClip]:
        rows = self._query_units("clips", "path, sample, frames, digest, extras")
        try:
            return [StoredClip(path, sample, n, digest, json.loads(extras)) for path, sample, n, digest, extras in rows]
        except (ValueError, TypeError) as error:
            raise self._make_corrupt_error(error) from error

    def get_unit_records(self) -> list[ReportRecord]:
        """Return the report records of preprocessing. Those of labelling are the header's ``notes``."""
        try:
            return [parse_report_record(*row[1:]) for row in self._query_units("notes", "*")]
        except TypeError as error:
            raise self._make_corrupt_error(error) from error

    def get_report_records(self) -> list[ReportRecord]:
        labelling_rows = (self.get_header() or {}).get("notes", [])
        return self.get_unit_records() + [parse_report_record(*row) for row in labelling_rows]

    def get_preview_paths(self) -> list[str]:
        return [path for (path,) in self._query_units("previews", "path")]

    def get_preview(self, path: str) -> bytes | None:
        rows = self._query("SELECT png FROM previews WHERE path = ? AND unit IN units", path)
        return rows[0][0] if rows else None

    def get_header(self) -> dict[str, Any] | None:
        """Return the catalogue's header, or None if no preparation has finished."""
        rows = self._query("SELECT CAST(header AS BLOB) FROM catalogue")
        return files.decode_header(rows[0][0], self.directory, "walks") if rows else None

    def get_catalogue(self) -> tuple[dict[str, Any], Columns]:
        """Return the verified header and label columns."""
        rows = self._query("SELECT CAST(header AS BLOB), CAST(columns AS BLOB) FROM catalogue")
        if not rows:
            raise WorkbenchError(
                f"The store {self.directory} has no catalogue: its preparation did not finish, or it is damaged. "
                "Load its source again to complete it."
            )
        header, content = files.decode_header(rows[0][0], self.directory, "walks"), rows[0][1] or b""
        checksum = _compute_catalogue_checksum(header, content)
        files.verify_checksum(self.directory, header, header.get("checksum"), checksum)
        try:
            with np.load(io.BytesIO(content)) as columns:
                return header, dict(columns)
        except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:  # format 1 has only the zip's checksum
            raise self._make_corrupt_error(error) from error

    def initialize_schema(self) -> None:
        """Create or migrate the tables. Call this before writing."""
        tables = {name for (name,) in self._query("SELECT name FROM sqlite_master")}
        if "catalogue" in tables:
            self.get_header()  # refuses a newer format before anything is changed
        self._query("PRAGMA secure_delete = ON")
        if "pending_units" not in tables:
            with self._connect() as connection:
                connection.executescript(SCHEMA)

    def get_cache_keys(self, *, pending_only: bool = False) -> set[str]:
        sql = "SELECT * FROM pending_units" if pending_only else "SELECT * FROM pending_units UNION SELECT * FROM units"
        return {key for (key,) in self._query(sql)}

    def select_units(self, cache_keys: set[str]) -> None:
        """Set the units that this writer reads, and that ``publish`` keeps."""
        self._selected_units = cache_keys

    def add_unit(self, packed: Packed) -> None:
        """Add a pending unit, completely or not at all. It is on disk after the next ``commit``."""
        unit = packed.cache_key
        with self._connect() as connection:
            try:
                connection.execute("INSERT INTO pending_units VALUES (?)", (unit,))
                for clip, content in packed.clips:
                    connection.execute("INSERT OR IGNORE INTO pixels VALUES (?, ?)", (clip.digest, content))
                    row = (unit, clip.path, clip.sample, clip.frame_count, clip.digest, json.dumps(clip.extras))
                    connection.execute("INSERT INTO clips VALUES (NULL, ?, ?, ?, ?, ?, ?)", row)
                for record in packed.notes:
                    connection.execute("INSERT INTO notes VALUES (?, ?, ?, ?, ?)", (unit, *astuple(record)))
                for path, image in packed.previews.items():
                    connection.execute("INSERT INTO previews VALUES (?, ?, ?)", (unit, path, image))
            except BaseException:
                connection.rollback()
                raise

    def commit(self) -> None:
        with self._connect() as connection:
            connection.commit()

    def publish(self, header: Mapping[str, Any], columns: Columns) -> None:
        """In one transaction, replace the catalogue, publish the selected units and erase all the others."""
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:  # np.savez reserves some column names
            for name, values in columns.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, values, allow_pickle=False)
        checksum = _compute_catalogue_checksum(header, buffer.getvalue())
        header_text = files.encode_header("walks", {**header, "checksum": checksum})
        cache_keys = self.get_cache_keys() if self._selected_units is None else self._selected_units
        with self._connect() as connection, connection:
            for table in ("catalogue", "units", "pending_units"):
                connection.execute(f"DELETE FROM {table}")
            connection.execute("INSERT INTO catalogue VALUES (?, ?)", (header_text, buffer.getvalue()))
            connection.executemany("INSERT INTO units VALUES (?)", [(key,) for key in cache_keys])
            for table in UNIT_TABLES:
                connection.execute(f"DELETE FROM {table} WHERE unit NOT IN units")
            connection.execute("DELETE FROM pixels WHERE digest NOT IN (SELECT digest FROM clips)")
        self._selected_units = None

    def copy_units_to(self, target: "Store") -> None:
        """Replace the content of ``target`` with this store's units and selection, without the catalogue."""
        with self._connect() as connection, target._connect() as target_connection, target_connection:
            connection.backup(target_connection)
            target_connection.execute("DELETE FROM catalogue")
        target._selected_units = self._selected_units


def create_store_directory(directory: Path) -> None:
    """Create a private directory for a store, or check that an existing one holds nothing else."""
    with files.translate_write_errors(directory):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if any(not entry.name.startswith((FILE_NAME, ".")) for entry in directory.iterdir()):
            raise WorkbenchError(f"{directory} holds other files. Choose a new or empty directory.")


@contextmanager
def open_writable_store(directory: Path) -> Iterator[Store]:
    """Yield the store in ``directory``, created or migrated as necessary. The caller must be its only writer."""
    with closing(Store(directory, create=True)) as store:
        store.initialize_schema()
        yield store


@contextmanager
def open_locked_store(directory: Path) -> Iterator[Store]:
    """Yield the store in ``directory`` for writing, creating it if necessary. A second writer blocks here."""
    create_store_directory(directory)
    with files.translate_write_errors(directory):
        lock = FileLock(directory / ".lock").acquire()
    with lock, open_writable_store(directory) as store:
        yield store


def _exit_with_parent(parent_pid: int) -> None:
    """Make a worker process exit when its parent is killed. loky would keep it until its idle timeout."""

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.25)
        os._exit(1)

    if os.name == "posix":  # on Windows, getppid does not change and may name a launcher
        threading.Thread(target=watch_parent, daemon=True).start()


def update_store(
    store: Store,
    jobs: Mapping[str, Callable[[], Packed]],
    *,
    workers: int | None,
    description: str,
    processes: bool = False,
) -> None:
    """Run the ``jobs`` whose cache key is not in the store, and select the units of all of them for publishing.

    A job may return another cache key than its own, to prevent or qualify the caching of its result.
    """
    worker_count = cpu_count() if workers is None else validate_integer("workers", workers, 1)
    selected_keys = store.get_cache_keys() & jobs.keys()
    tasks = [delayed(job)() for key, job in jobs.items() if key not in selected_keys]
    options: dict[str, Any] = {"backend": "threading"}
    if processes or len(tasks) >= MIN_UNITS_FOR_PROCESSES:
        options = {"backend": "loky", "initializer": _exit_with_parent, "initargs": (os.getpid(),)}
    results = Parallel(worker_count, return_as="generator_unordered", **options)(tasks) if tasks else []
    commit_time = time.monotonic()
    try:
        with create_progress_bar(description, len(jobs), "sources", initial=len(selected_keys)) as bar:
            for packed in results:
                store.add_unit(packed)
                selected_keys.add(packed.cache_key)
                bar.update()
                if time.monotonic() - commit_time > COMMIT_INTERVAL_SECONDS:
                    store.commit()
                    commit_time = time.monotonic()
    finally:
        store.commit()
    store.select_units(selected_keys)


def write_catalogue(
    store: Store, rows: LabelledClips, header: Mapping[str, Any], records: Sequence[ReportRecord] = ()
) -> None:
    """Publish the clips of ``rows``, in this order and with these labels."""
    # Imported here because it imports xarray, which worker processes do not need.
    from workbench.core.labels import LABELS, make_sequence_names

    names = dict.fromkeys([*LABELS, *(name for _, labels in rows for name in labels)])
    columns: dict[str, Any] = {}
    for name in names:
        example = next((labels[name] for _, labels in rows if name in labels), "")
        missing_value = "" if isinstance(example, str) else np.nan
        columns[name] = [labels.get(name, missing_value) for _, labels in rows]
    columns |= {
        "sequence": make_sequence_names(columns),
        "frames": [clip.frame_count for clip, _ in rows],
        "digest": [clip.digest for clip, _ in rows],
        "path": [clip.path for clip, _ in rows],
    }
    arrays = {name: np.array(values) for name, values in columns.items()}
    store.publish({**header, "notes": [astuple(record) for record in records]}, arrays)
