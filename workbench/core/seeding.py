"""Random numbers that repeat, and that leave the user's own stream where it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from workbench.core.validation import validate_integer


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the CPU's generator. Afterwards restore it, and the generator of a CUDA ``device``."""
    with torch.random.fork_rng(devices=[device] if device is not None and device.type == "cuda" else []):
        torch.default_generator.manual_seed(validate_integer("seed", seed, 0))
        yield
