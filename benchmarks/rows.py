"""One function for each row of the speed table."""

import os
import subprocess
import sys
import tempfile
import uuid
import zipfile
from collections.abc import Callable
from functools import partial
from multiprocessing import Pool
from pathlib import Path

import numpy as np
import torch

import workbench as wb
from benchmarks import baselines
from benchmarks.measure import DEVICE, PRECISION, Row, operations, peak_memory, seconds
from workbench.core.device import configure_backend
from workbench.training import Recipe
from workbench.training.batches import StoredBatches
from workbench.training.train_step import TrainStep

# Real data is not shipped. This folder should hold casia-a.zip and the other files that accuracy.py names.
DATA = Path(os.environ.get("GAIT_WORKBENCH_DATA", "../shared/data"))
ON_GPU = DEVICE.type == "cuda"


def walks_of(lengths: list[int]) -> wb.data.Walks:
    demo = wb.data.demo()
    clips = [np.resize(demo[7 * n % len(demo)], (length, 64, 64)) for n, length in enumerate(lengths)]
    return wb.data.from_arrays(clips, subject=np.arange(len(clips)) % 10, take=np.arange(len(clips)))


def embedding(name: str) -> Row:
    lengths = np.random.default_rng(0).integers(45, 110, 400 if ON_GPU else 8).tolist()
    walks, model = walks_of(lengths), wb.models.build(name)
    ours, peak = seconds(lambda: wb.embed(model, walks)), peak_memory()
    work = operations(lambda: model.network(torch.zeros(1, 12, 64, 64))) / 12 * sum(lengths)
    network = baselines.in_default_layout(model.network)
    return Row(
        f"Embed, {name}",
        seconds(lambda: baselines.embed(network, walks), 2 if ON_GPU else 1),
        ours,
        sum(lengths),
        work,
        peak=peak,
    )


def training(name: str) -> Row:
    walks = wb.data.demo()
    recipe = Recipe(optimizer="sgd", learning_rate=0.01, batch=(8, 4) if ON_GPU else (4, 2), frames=(20, 20))
    source = StoredBatches(walks, walks.index["subject"].values, recipe, 0)
    batch = next(source.iter_batches(0, DEVICE))
    step = TrainStep(wb.models.build(name).network, source, recipe, seed=0, device=DEVICE, precision=PRECISION)
    with configure_backend(DEVICE, PRECISION):
        ours, peak = seconds(lambda: step.run(batch, 0), 4), peak_memory()
    trainer = baselines.Trainer(wb.models.build(name).network, recipe, source.class_count)
    work, note = (
        operations(lambda: trainer.step(batch)),
        f"loading is {seconds(lambda: source[0]) / ours:.1%} of a step",
    )
    return Row(
        f"Training step, {name}",
        seconds(lambda: trainer.step(batch), 3 if ON_GPU else 1),
        ours,
        20 * len(batch.inputs),
        work,
        note=note,
        peak=peak,
    )


def moving_window() -> Row:
    walks, model, windows = walks_of([60] * 100), wb.models.build("vpnet-t"), iter([4, 8, 12, 16])
    trace = wb.trace(model, walks)
    ours = seconds(lambda: trace.embed(window=next(windows), k=4), 4)
    return Row(
        "Change window or k, vpnet-t, 100 walks",
        seconds(lambda: wb.embed(model.with_settings(window=8), walks), 1),
        ours,
    )


def searching() -> Row:
    values = np.random.default_rng(0).standard_normal((2, 4800, 16, 256), np.float32)
    probes, gallery = (wb.embeddings(side, subject="", dims=("sequence", "part", "channel")) for side in values)
    ours, peak = seconds(lambda: wb.search(probes, gallery)), peak_memory()
    same = np.mean(wb.search(probes, gallery)["entry"].values[:, 0] == baselines.search(*values))
    baseline, note = seconds(lambda: baselines.search(*values), 2), f"{same:.2%} the same neighbours"
    return Row("Search 4,800 x 4,800, 16 x 256", baseline, ours, 0, 2 * 4800**2 * 4096, "float32", note, peak)


def preparing() -> Row:
    if not (DATA / "casia-a.zip").exists():
        return Row("Prepare CASIA-A", np.nan, np.nan, note="set GAIT_WORKBENCH_DATA to a folder with casia-a.zip")
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(DATA / "casia-a.zip") as archive:
        archive.extractall(source := Path(scratch) / "source")
        jobs = [
            (folder, Path(scratch) / f"{n}.pkl")
            for n, folder in enumerate({file.parent for file in source.rglob("*.png")})
        ]
        with Pool(2) as pool:
            baseline = seconds(lambda: pool.starmap(baselines.prepare_sequence, jobs))
        ours = seconds(lambda: wb.data.load(source, out=Path(scratch) / uuid.uuid4().hex, workers=2))
    return Row("Prepare CASIA-A, two workers", baseline, ours, note="ours also removes specks")


def long_sequence() -> Row:
    model, short, long = wb.models.build("vpnet-t"), walks_of([1000]), walks_of([10_000])
    base, before = seconds(lambda: wb.embed(model, short), 2), peak_memory()
    ours = seconds(lambda: wb.embed(model, long), 1)
    note = f"{ours / base:.1f} times as long; {(peak_memory() - before) / 1e6:.0f} MB more, "
    note += f"of which features are {9000 * 16 * 256 * 4 / 1e6:.0f}"
    return Row("Embed 10,000 frames, against ten times 1,000", 10 * base, ours, note=note)


def starting() -> Row:
    def run(*arguments: str) -> float:
        return seconds(lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True))

    note = f"import workbench takes {run('-c', 'import workbench'):.2f} s"
    return Row(
        "gait-workbench --help, against import torch",
        run("-c", "import torch"),
        run("-m", "workbench", "--help"),
        note=note,
    )


ROWS: dict[str, Callable[[], Row]] = {
    **{
        f"embed-{name}": partial(embedding, name)
        for name in ("vpnet-mini", "vpnet-small", "vpnet-t", "gaitbase", "gaitgl", *["vpnet-l"] * ON_GPU)
    },
    **{f"train-{name}": partial(training, name) for name in ("vpnet-t", *["vpnet-l"] * ON_GPU)},
    "window": moving_window,
    "search": searching,
    "prepare": preparing,
    "long": long_sequence,
    "start": starting,
}
