"""The files of a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from workbench.core.errors import WorkbenchError
from workbench.core.files import decode_header, encode_header, write_bytes
from workbench.core.netcdf import load_into_memory, open_netcdf, write_netcdf
from workbench.data.walks import Walks
from workbench.models.serialization import CHECKPOINT_FILE, MODEL_FILE, PROGRESS_FILE, RECORD_FILE

LOCK_TIMEOUT = 2  # seconds; longer than is_training holds the lock


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def record_file(self) -> Path:
        return self.path / RECORD_FILE

    @property
    def model_file(self) -> Path:
        """The initial weights until the first checkpoint, and that checkpoint's weights afterwards."""
        return self.path / MODEL_FILE

    @property
    def checkpoint_file(self) -> Path:
        return self.path / CHECKPOINT_FILE

    @property
    def stop_file(self) -> Path:
        return self.path / "stop"

    @property
    def log_file(self) -> Path:
        return self.path / "log.txt"

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Held while training. The operating system releases it when the process dies."""
        try:
            lock = FileLock(self.path / ".lock", timeout=LOCK_TIMEOUT).acquire()
        except Timeout:
            raise WorkbenchError(
                f"{self.path} is being trained already. Watch it with wb.load, or stop() it."
            ) from None
        with lock:
            yield

    def is_training(self) -> bool:
        if not (self.path / ".lock").exists():
            return False
        try:
            with FileLock(self.path / ".lock", timeout=0):
                return False
        except Timeout:
            return True
        except OSError:  # a read-only copy
            return False

    def read_record(self) -> dict[str, Any]:
        return decode_header(self.record_file.read_bytes(), self.record_file, "run")

    def read_progress(self) -> dict[str, Any]:
        if (path := self.path / PROGRESS_FILE).exists():
            return decode_header(path.read_bytes(), path, "progress")
        return {"state": "stopped", "step": 0, "history": [], "seconds_left": None, "message": ""}

    def write_progress(self, progress: dict[str, Any]) -> None:
        write_bytes(self.path / PROGRESS_FILE, encode_header("progress", progress).encode())

    def write_walks(self, split: str, walks: Walks) -> None:
        write_netcdf(self.path / f"{split}.nc", "selection", walks.index, walks.get_store_header(), overwrite=True)

    def open_walks(self, split: str) -> Walks:
        """Reopen the ``training`` or ``validation`` walks from their store."""
        advice = "Load the data and repeat the wb.train call with the same out=; it continues from its checkpoint."
        if not (path := self.path / f"{split}.nc").exists():
            raise WorkbenchError(f"{path}, the list of this run's {split} walks, is missing. {advice}")
        with open_netcdf(path) as (header, index):
            try:
                return Walks.from_index(load_into_memory(index), header)
            except WorkbenchError as error:
                raise WorkbenchError(f"{error} {advice}") from error
