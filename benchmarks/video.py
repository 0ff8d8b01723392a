"""python -m benchmarks.video speed [CLIP] | kth [DIRECTORY ...]: the figures of docs/video.md."""

import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
from ai_edge_litert.interpreter import Interpreter

import workbench as wb
from tests.drawn_video import Walker, draw_frames, write_video
from workbench.data.video.extraction import prepare_video
from workbench.data.video.weights import LANDMARK_FILE, fetch_pose_weights

DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"
REPEAT_COUNT = 2


def measure_seconds(function: Callable[[], object]) -> float:
    durations = []
    for _ in range(REPEAT_COUNT):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def decode_video(path: Path) -> int:
    capture = cv2.VideoCapture(str(path))
    return sum(iter(lambda: capture.read()[0], False))


def record_model_calls(path: Path) -> Counter[Interpreter]:
    """Prepare ``path``, and return the number of calls of each network."""
    call_counts: Counter[Interpreter] = Counter()
    invoke = Interpreter.invoke

    def count_call(interpreter: Interpreter) -> None:
        call_counts[interpreter] += 1
        invoke(interpreter)

    with patch.object(Interpreter, "invoke", count_call):
        clips = prepare_video(path, path.name, "pose").clips
    print(f"{path.name}: walks of {[len(clip.frames) for clip in clips]} frames, {call_counts.total()} model calls")
    return call_counts


def measure_call_seconds(interpreter: Interpreter) -> float:
    return measure_seconds(lambda: [interpreter.invoke() for _ in range(20)]) / 20


def measure_peak_megabytes(path: Path) -> float:
    prepare_video(path, path.name, "pose")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def write_walking_video(path: Path, seconds: int, size: tuple[int, int]) -> Path:
    """Write one walker who crosses the frame every four seconds, in alternate directions, under a slow pan."""
    waypoints = tuple((4 * index, 420 if index % 2 else 60) for index in range(seconds // 4 + 1))
    return write_video(path, draw_frames([Walker(waypoints)], seconds=seconds, size=size, pan_speed=15))


def benchmark_memory(directory: Path) -> None:
    durations = (4, 24)
    paths = [write_walking_video(directory / f"{seconds}.mp4", seconds, (960, 540)) for seconds in durations]
    with ProcessPoolExecutor(2, get_context("spawn"), max_tasks_per_child=1) as pool:
        for seconds, megabytes in zip(durations, pool.map(measure_peak_megabytes, paths), strict=True):
            print(f"Peak memory for {seconds} s of video: {megabytes:.0f} MB", flush=True)


def benchmark_speed(clip_path: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        benchmark_memory(directory)  # first, because a child process inherits its parent's peak
        path = Path(clip_path) if clip_path else write_walking_video(directory / "1080p.mp4", 8, (1920, 1080))
        frame_count, call_counts = decode_video(path), record_model_calls(path)
        landmarker = Interpreter(str(fetch_pose_weights() / LANDMARK_FILE), num_threads=1)
        landmarker.allocate_tensors()
        decode_seconds = measure_seconds(lambda: decode_video(path))
        model_seconds = sum(count * measure_call_seconds(network) for network, count in call_counts.items())
        minimal_seconds = frame_count * measure_call_seconds(landmarker)
        total_seconds = measure_seconds(lambda: prepare_video(path, path.name, "pose"))
        print("\n| Work | Frames a second | Time of preparation over this |\n|---|---|---|")
        for label, seconds in {
            "Decoding and one landmark call a frame": decode_seconds + minimal_seconds,
            "Decoding and the model calls that preparation makes": decode_seconds + model_seconds,
            "Preparation": total_seconds,
        }.items():
            print(f"| {label} | {frame_count / seconds:.0f} | {total_seconds / seconds:.2f} |", flush=True)


def benchmark_kth(*directories: str) -> None:
    """Enroll scene d1 and probe with the other scenes. A probe whose subject is not enrolled is not scored."""
    sources = directories or (DATA_DIRECTORY / "kth", DATA_DIRECTORY / "kth-more")
    print("| Segmenter | Walks | Videos with a walk | Subjects enrolled | Probes | Starter | Gait energy image |")
    print("|---" * 7 + "|")
    for segmenter in ("pose", "background-subtraction"):
        walks = wb.data.concat_walks([wb.data.load(source, segmenter=segmenter) for source in sources])
        enrolled = walks.sel(condition="d1")
        probes = walks.drop(condition="d1")
        probes = probes[np.isin(probes.index["subject"], enrolled.subjects)]
        cells = [segmenter, len(walks), len(np.unique(walks.index["video"])), len(enrolled.subjects), len(probes)]
        for model in ("starter", "gei"):
            scores = wb.evaluate(wb.embed(model, probes), gallery=wb.embed(model, enrolled))
            low, high = scores["interval"].values.ravel()
            cells.append(f"{scores['mean_rank1'].item():.1f} ({low:.0f} to {high:.0f})")
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["speed", *arguments]:
            benchmark_speed(*arguments)
        case ["kth", *arguments]:
            benchmark_kth(*arguments)
        case _:
            sys.exit(__doc__)
