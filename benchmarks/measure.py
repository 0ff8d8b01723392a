"""Clocks, memory and the hardware's limit."""

import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch.utils.flop_counter import FlopCounterMode

from workbench.core.device import PRECISIONS, linear, resolve_device, resolve_precision

DEVICE = resolve_device()
PRECISION = resolve_precision(DEVICE)


@dataclass
class Row:
    work: str
    baseline: float  # seconds
    ours: float
    frames: int = 0
    operations: float = 0
    precision: str = PRECISION
    note: str = ""
    peak: float = 0

    def as_markdown(self, rates: dict[str, float]) -> str:
        times = [
            f"{self.frames / time:,.0f} frames/s" if self.frames else f"{time:.3g} s"
            for time in (self.baseline, self.ours)
        ]
        share = (
            f"{self.operations / self.ours / rates[self.precision]:.0%} of {self.precision}" if self.operations else ""
        )
        cells = [self.work, *times, f"{self.baseline / self.ours:.1f}x", share, f"{self.peak / 1e6:,.0f} MB", self.note]
        return f"| {' | '.join(cells)} |"


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The best of some runs, which leaves out warming up and other programs."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        if DEVICE.type != "cpu":
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - began)
    return min(times)


def operations(work: Callable[[], object]) -> float:
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def peak_memory() -> float:
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def with_peak_memory(measure: Callable[[], Row]) -> Row:
    row = measure()
    row.peak = row.peak or peak_memory()
    return row


@torch.no_grad()
def matrix_rates() -> tuple[str, dict[str, float]]:
    """Operations a second in a large product, by the faster of the two libraries that torch offers."""
    size, rates = 2048 if DEVICE.type == "cpu" else 8192, {}
    for precision in dict.fromkeys(["float32", PRECISION]):
        matrix = torch.randn(size, size, device=DEVICE).to(PRECISIONS[precision])
        rates[precision] = (
            2 * size**3 / min(seconds(partial(product, matrix, matrix), 8) for product in (torch.mm, linear))
        )
    return (
        torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{DEVICE}, {torch.get_num_threads()} threads",
        rates,
    )
