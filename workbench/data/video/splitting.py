"""Split a track where the person turns round, and name each part's direction."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from scipy import ndimage

from workbench.data.video.detections import Box, Detection

# Distances are in body heights.
MIN_REVERSAL = 0.5
MAX_STEP = 0.6
MIN_DISPLACEMENT = 0.4
DEPTH_SCALE = 3  # distance covered per unit of log height, at a typical distance from the camera


class _Located(Protocol):
    box: Box
    center_x: float
    heading: complex


def split_track[T: _Located](track: list[T]) -> Iterator[list[T]]:
    """Yield the parts of ``track`` between reversals of its trajectory.

    A moving camera also reverses the trajectory, so where headings are known they must reverse too. Without
    headings, a jump across the frame also splits the track, because the largest blob is then another person.
    """
    heights, headings = np.array([item.box.height for item in track]), np.array([item.heading for item in track])
    positions = np.array([item.center_x for item in track], complex) / np.median(heights)
    has_headings = headings.any()
    if has_headings:
        # The median removes frames whose mask has lost the legs.
        positions += 1j * DEPTH_SCALE * np.log(ndimage.median_filter(heights, 15, mode="mirror"))
    start = origin = farthest = 0
    for index in range(1, len(track)):
        distance, max_distance = abs(positions[[index, farthest]] - positions[origin])
        if not has_headings and abs(positions[index] - positions[index - 1]) > MAX_STEP:
            yield track[start:index]
            start = origin = farthest = index
        elif distance > max_distance:
            farthest = index
        elif max_distance - distance > MIN_REVERSAL:
            if (headings[origin:farthest].sum() * headings[farthest : index + 1].sum().conjugate()).real <= 0:
                yield track[start:farthest]
                start = farthest
            origin, farthest = farthest, index
    yield track[start:]


def classify_direction(detections: Sequence[Detection]) -> str:
    """Return the direction of travel in the frame, or that of the heading for a person who stays in one position."""
    first, last = detections[0], detections[-1]
    displacement = (last.center_x - first.center_x) / max(first.box.height, last.box.height)
    growth = last.box.height / first.box.height
    heading = complex(np.mean([detection.heading for detection in detections]))
    # A camera that follows the walker can cause a displacement in any direction, but not a large one.
    if abs(heading) > 0.5 and abs(displacement) < 1:
        if abs(heading.real) > abs(heading.imag):
            return "right" if heading.real > 0 else "left"
        return "towards" if heading.imag > 0 else "away"
    if abs(displacement) > MIN_DISPLACEMENT:
        return "right" if displacement > 0 else "left"
    return "towards" if growth > 1.1 else "away" if growth < 0.9 else "on the spot"
