"""The `lab` and `check` commands: copy the notebooks, launch JupyterLab, and fill the caches for offline use."""

import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import workbench as wb
from workbench.core.files import get_package_directory, write_bytes

# JupyterLab would otherwise ask the internet for news, updates and extensions.
OFFLINE_OPTIONS = (
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
)


def copy_notebooks(directory: Path) -> list[Path]:
    """Copy the notebooks that ``directory`` lacks, and return the paths of all of them."""
    sources = sorted(get_package_directory("notebooks").glob("*.ipynb"))
    for source in sources:
        if not (directory / source.name).exists():
            write_bytes(directory / source.name, source.read_bytes(), overwrite=False)
    return [directory / source.name for source in sources]


def launch_lab(directory: Path, arguments: Sequence[str]) -> int:
    """Run JupyterLab on the notebooks in ``directory``, and return its exit status."""
    directory = directory.expanduser().resolve()
    first_notebook = copy_notebooks(directory)[0]
    options = [
        *OFFLINE_OPTIONS,
        "--allow-root",  # root is the only user in many containers
        f"--ServerApp.root_dir={directory}",
        f"--LabApp.default_url=/lab/tree/{first_notebook.name}",
    ]
    if not any(argument.startswith(("--ip", "--ServerApp.ip")) for argument in arguments):
        options.append("--ip=127.0.0.1")
    server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options, *arguments])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # JupyterLab receives the same SIGINT, and prompts before it exits
    signal.signal(signal.SIGTERM, lambda *_: server.terminate())
    return server.wait()


def _check_device() -> str:
    from workbench.core.device import resolve_device, resolve_precision

    device = resolve_device()
    return f"{device}, in {resolve_precision(device)}"


def _check_demo_data() -> str:
    embeddings = wb.embed("starter", wb.data.demo().split()[1])
    wb.data.demo("wild")
    rank1 = float(wb.evaluate(embeddings)["mean_rank1"].mean())
    return f"cached; the starter's rank-1 is {rank1:.0f}% on synthetic walkers"


def _check_pose_segmenter() -> str:
    from workbench.data.video.pose import PoseModel

    return f"the runtime loads the weights in {PoseModel().weights_directory}"


def _check_umap() -> str:
    wb.project(wb.embed("gei", wb.data.demo()[:60]), method="umap")
    return "compiled"


def _check_figure_export() -> str:
    with tempfile.TemporaryDirectory() as directory:
        wb.plot.save(wb.plot.temporal_shift(), Path(directory) / "check.pdf")
    return "a PDF was written"


def run_checks() -> Iterator[tuple[bool, str]]:
    """Yield, for each check, whether it passed and a line that describes the result."""
    checks: dict[str, Callable[[], str]] = {
        "Device": _check_device,
        "Demo data": _check_demo_data,
        "Video segmenter": _check_pose_segmenter,
        "UMAP": _check_umap,
        "Figure export": _check_figure_export,
    }
    for name, check in checks.items():
        try:
            yield True, f"{name}: {check()}"
        except (wb.WorkbenchError, ImportError) as error:
            yield False, f"{name}: {error}"
