"""Train in a separate process, which outlives the notebook that started it."""

import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from workbench.core.device import Device
from workbench.core.errors import WorkbenchError
from workbench.core.pickling import dump_by_value
from workbench.training.losses import ExtraLoss
from workbench.training.run_directory import RunDirectory
from workbench.training.trainer import run_training


def launch_training(
    directory: RunDirectory, network: nn.Module, losses: Mapping[str, ExtraLoss], device: Device
) -> None:
    """Return once the new process holds the run's lock."""
    # A notebook's code reaches our own child process through its pipe. It is never stored.
    payload = pickle.dumps(sys.path) + dump_by_value((network, dict(losses), device))
    detached: dict[str, Any] = {"start_new_session": True}
    if sys.platform == "win32":
        detached = {"creationflags": subprocess.DETACHED_PROCESS | subprocess.CREATE_NEW_PROCESS_GROUP}
    command = [sys.executable, "-c", f"from {__name__} import main; main()", str(directory.path)]
    with directory.log_file.open("ab") as log:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, **detached)
    threading.Thread(target=process.communicate, args=(payload,), daemon=True).start()
    while not directory.is_training() and process.poll() is None:
        time.sleep(0.05)
    if process.poll():
        last_line = "".join(directory.log_file.read_text(errors="replace").strip().splitlines()[-1:])
        raise WorkbenchError(f"Background training could not start: {last_line} See {directory.log_file}.")


def main() -> None:
    sys.path[:] = pickle.load(sys.stdin.buffer)
    run_training(RunDirectory(Path(sys.argv[1])), *pickle.load(sys.stdin.buffer))
