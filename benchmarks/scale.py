"""python -m benchmarks.scale: memory at one and ten times CASIA-A, and opening a store of OUMVLP's size."""

import shutil
import tempfile
import zipfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import workbench as wb
from benchmarks.measure import peak_memory, seconds
from benchmarks.rows import DATA
from workbench.data.records import StoredClip
from workbench.data.store import open_locked_store, write_catalogue


def preparation(source: Path) -> str:
    load, before = wb.data.load, peak_memory()
    # One worker, so that all of the work is in the process that is measured.
    took = seconds(lambda: load(source, out=source.with_name(f"{source.name}-store"), workers=1), 1)
    return f"Prepare {len(list(source.iterdir()))} x CASIA-A: {took:.0f} s, {(peak_memory() - before) / 1e6:.0f} MB"


def evaluation(count: int) -> str:
    values = np.random.default_rng(0).standard_normal((count, 512), np.float32)
    features = wb.embeddings(values, subject=np.arange(count) // 12, take=np.arange(count) % 12)
    wb.evaluate(features[:48])
    before = peak_memory()
    took = seconds(lambda: wb.evaluate(features), 1)
    extra = (peak_memory() - before) / 1e6
    return f"Evaluate {count:,} embeddings ({values.nbytes / 1e6:.0f} MB): {took:.1f} s, {extra:.0f} MB"


def opening(folder: Path) -> str:
    """The catalogue is of full size. Pixels are not read on opening, so none are stored."""
    labels = [
        {"subject": f"{n // 28:05d}", "take": f"{n % 2:02d}", "view": f"{n // 2 % 14 * 15:03d}"} for n in range(270_000)
    ]
    rows = [(StoredClip("/".join(row.values()), "", 70, hash(str(row)), {}), row) for row in labels]
    with open_locked_store(folder) as store:
        write_catalogue(
            store, rows, {"dataset": "oumvlp", "layout": "oumvlp", "protocol": "oumvlp", "origin": "synthetic"}
        )
    return f"Open a store of 270,000 sequences: {seconds(lambda: wb.data.load(folder), 1):.2f} s"


def alone(measure: Callable[..., str], argument: object) -> None:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        print(pool.submit(measure, argument).result(), flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(DATA / "casia-a.zip") as archive:
        root = Path(scratch)
        archive.extractall(root / "once" / "0")
        for copy in range(10):
            shutil.copytree(
                root / "once" / "0", root / "tenfold" / str(copy), copy_function=lambda a, b: Path(b).hardlink_to(a)
            )
        for name in ("once", "tenfold"):
            alone(preparation, root / name)
        for count in (240, 2400, 24_000):
            alone(evaluation, count)
        alone(opening, root / "large")


if __name__ == "__main__":
    main()
