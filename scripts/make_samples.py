"""Write one small file of each kind in the current format, which the tests of every later release reopen.

    python scripts/make_samples.py [OUTPUT_DIRECTORY]

The store of videos is made from a video of masks, so no weights are downloaded.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
import xarray as xr

import workbench as wb
from workbench.core.files import FORMAT_VERSION
from workbench.core.netcdf import write_netcdf
from workbench.data import Walks

TINY_VPNET = {"widths": (4, 4, 8), "channels": 4, "parts": 2, "heads": 2, "pool_size": 8, "frames": 3}
REJECTOR_OPTIONS = {
    "residual": {"method": "residual", "hidden": 8},
    "threshold-metric": {"method": "threshold+metric"},
    "evidential": {"method": "evidential"},
}


def make_walks() -> Walks:
    source = wb.data.synthetic_walks(3, scene="varied", seed=5).sel(take=["01", "02", "03"])
    subjects = source.index["subject"].values
    return wb.data.from_arrays([clip[:4] for clip in source], subject=subjects, dataset="sample", origin="synthetic")


def make_video_walks(directory: Path) -> Walks:
    clip = wb.data.synthetic_walks(1, scene="short-studio", seed=1, workers=1).sel(view="090", condition="nm")[0]
    (directory / "ann").mkdir(parents=True)
    writer = cv2.VideoWriter(str(directory / "ann/a.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 25, (320, 180))
    for index in range(36):
        frame, left = np.zeros((180, 320, 3), np.uint8), 10 + 4 * index
        frame[26:154, left : left + 128] = cv2.resize(clip[index % len(clip)], (128, 128))[..., None]
        writer.write(frame)
    writer.release()
    return wb.data.load(directory, segmenter="background-subtraction")


def make_gaussian_embeddings(subject_count: int, seed: int) -> xr.DataArray:
    rng = np.random.default_rng(seed)
    values = np.repeat(rng.normal(size=(subject_count, 12)), 4, axis=0)
    values += rng.normal(size=values.shape) * ([3, 3] + [0.3] * 10)  # two noisy channels, for the metric to discount
    subjects = np.repeat([f"{seed}-{index}" for index in range(subject_count)], 4)
    takes = np.tile(np.arange(4), subject_count)
    return wb.embeddings(values, subject=subjects, take=takes, model="gaussian", dataset="gaussian")


def write_model_samples(output_directory: Path, walks: Walks) -> None:
    run = wb.train(walks, steps=4, **TINY_VPNET)
    shutil.copytree(run.path, output_directory / "run", ignore=shutil.ignore_patterns(".*"))
    trace, embeddings = wb.trace(run.model, walks, precision="float32"), wb.embed(run.model, walks, precision="float32")
    # No sample may record an absolute path.
    write_netcdf(output_directory / "run/training.nc", "selection", walks.index, {"store": "walks"}, overwrite=True)
    trace.walks = None
    rejector = wb.openset.fit(embeddings)
    gaitbase = wb.train(walks, "gaitbase", widths=(8, 8, 8, 8), channels=4, steps=2, frames=3).model
    items = {
        "walks": walks,
        "model.safetensors": run.model,
        "embeddings.nc": embeddings,
        "scores.nc": wb.evaluate(embeddings),
        "trace.nc": trace,
        "sweep.nc": trace.sweep(window=[2, None], k=[0, 6]),
        "rejector.safetensors": rejector,
        "gallery.safetensors": wb.Gallery(embeddings[::3], rejector),
        "gaitbase.safetensors": gaitbase,
        "gaitbase-embeddings.nc": wb.embed(gaitbase, walks, precision="float32"),
    }
    for name, item in items.items():
        wb.save(item, output_directory / name)


def write_open_set_samples(output_directory: Path) -> None:
    fit_on, test_on = make_gaussian_embeddings(16, seed=0), make_gaussian_embeddings(6, seed=1)
    enrolled, probes = wb.openset.leave_out(test_on)
    wb.save(probes, output_directory / "probes.nc")
    for name, options in REJECTOR_OPTIONS.items():
        gallery = wb.Gallery(enrolled, wb.openset.fit(fit_on, **options))
        wb.save(gallery, output_directory / f"{name}-gallery.safetensors")
        wb.save(gallery.identify(probes, top=2), output_directory / f"{name}-answers.nc")
    benchmark = wb.openset.benchmark(fit_on, test_on, methods=["none", "threshold"], rates=[0, 0.5], draws=2)
    wb.save(benchmark, output_directory / "benchmark.nc")


def main() -> None:
    output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else f"tests/samples/format-{FORMAT_VERSION}")
    output_directory.mkdir(parents=True)  # fails if it exists: released samples are never rewritten
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["GAIT_WORKBENCH_CACHE"] = f"{temporary_directory}/cache"
        write_model_samples(output_directory, make_walks())
        write_open_set_samples(output_directory)
        video_store = make_video_walks(Path(temporary_directory) / "videos").path
        shutil.copytree(video_store, output_directory / "video-walks", ignore=shutil.ignore_patterns(".*"))


if __name__ == "__main__":
    main()
