"""Samples of P subjects by K sequences."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.training.recipes import Recipe


class Sample(NamedTuple):
    indices: NDArray[np.intp]  # of sequences, subject by subject
    classes: NDArray[np.intp]
    starts: NDArray[np.float64]  # where each clip starts in its sequence, from 0 to 1
    frame_count: int


class Sampler:
    def __init__(self, subjects: Sequence[str] | NDArray[np.str_], recipe: Recipe) -> None:
        names, self._classes = np.unique(subjects, return_inverse=True)
        order = np.argsort(self._classes, kind="stable")
        self._class_indices = np.split(order, np.flatnonzero(np.diff(self._classes[order])) + 1)
        self._recipe = recipe
        self.class_count = len(names)

    def draw_sample(self, rng: np.random.Generator) -> Sample:
        subject_count, take_count = self._recipe.batch
        groups = [self._class_indices[index] for index in rng.choice(self.class_count, subject_count, replace=False)]
        indices = np.concatenate([rng.choice(group, take_count, replace=len(group) < take_count) for group in groups])
        min_frames, max_frames = self._recipe.frames
        starts = rng.random(len(indices))
        return Sample(indices, self._classes[indices], starts, int(rng.integers(min_frames, max_frames + 1)))


def take_consecutive_frames(sequence: NDArray[Any], start: float, frame_count: int) -> NDArray[Any]:
    """A sequence that is too short wraps around."""
    start_count = len(sequence) - frame_count + 1 if len(sequence) >= frame_count else len(sequence)
    return sequence[(int(start * start_count) + np.arange(frame_count)) % len(sequence)]
