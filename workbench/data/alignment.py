"""The field's standard alignment of a silhouette, and the removal of specks before it."""

import cv2
import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]

SIZE = 64
CUT = 10  # columns that the 64 x 44 convention removes from each side
MAX_BLANK_SUM = 10_000
MIN_PART_FRACTION = 0.012  # of the body's area, for a head or foot
# The frame shapes of published aligned data: square, or with the side columns cropped.
ALIGNED_SHAPES = {(64, 64), (64, 44), (128, 128), (128, 88)}


def crop_rows(frame: Pixels) -> Pixels:
    """Remove the blank rows above and below the foreground."""
    if not frame.size or (frame[0].any() and frame[-1].any()):
        return frame
    _, top, _, height = cv2.boundingRect(frame)
    return frame[top : top + height]


def align(frame: Pixels) -> Pixels | None:
    """Scale the foreground to 64 rows and centre it on its median column. Return None for a blank frame."""
    cropped = crop_rows(frame)
    height, width = cropped.shape
    scaled_width = int(SIZE * (width / height)) if height else 0
    if not 0 < scaled_width < 1 << 15 or cv2.sumElems(cropped)[0] <= MAX_BLANK_SUM:
        return None
    scaled = cv2.resize(cropped, (scaled_width, SIZE), interpolation=cv2.INTER_CUBIC)
    cumulative_sum = cv2.reduce(scaled, 0, cv2.REDUCE_SUM, dtype=cv2.CV_32S)[0].cumsum()
    centre = int(cumulative_sum.searchsorted(cumulative_sum[-1] // 2, side="right"))
    if centre in (0, scaled_width):
        return None
    left, right = max(centre - SIZE // 2, 0), min(centre + SIZE // 2, scaled_width)
    aligned = np.zeros((SIZE, SIZE), np.uint8)
    offset = SIZE // 2 - centre
    aligned[:, left + offset : right + offset] = scaled[:, left:right]
    return aligned


def remove_specks(frame: Pixels) -> tuple[Pixels, int]:
    """Erase the connected components that are not part of the body. Return the frame and their count.

    The body's bounding box starts at the largest component and absorbs nearby ones. The maximum gap grows with a
    component's area, so a detached head or foot is kept and a speck at the same distance is erased.
    """
    left, top, width, height = cv2.boundingRect(frame) if frame.size else (0, 0, 0, 0)
    if not width:
        return frame, 0
    region = frame[top : top + height, left : left + width]
    contours, _ = cv2.findContours(region, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if len(contours) == 1:
        return frame, 0
    # Contours pass through pixel centres, so the pixel count is area + perimeter / 2 + 1 (Pick's theorem).
    areas = [cv2.contourArea(contour) + cv2.arcLength(contour, True) / 2 + 1 for contour in contours]
    boxes = [cv2.boundingRect(contour) for contour in contours]
    largest, *remaining = sorted(range(len(contours)), key=lambda component: -areas[component])
    x, y, w, h = boxes[largest]
    body_box = [x, y, x + w, y + h]
    body_area = areas[largest]

    def is_body_part(component: int) -> bool:
        x, y, w, h = boxes[component]
        horizontal_gap = max(body_box[0] - x - w, x - body_box[2], 0)
        vertical_gap = max(body_box[1] - y - h, y - body_box[3], 0)
        area_fraction, body_height = areas[component] / body_area, body_box[3] - body_box[1]
        if y < body_box[1] and area_fraction < 0.5:  # above the body, accept only a head
            min_area = (0.3 if area_fraction < 0.1 else 0.15) * max(w, h) ** 2
            is_solid = area_fraction > MIN_PART_FRACTION and areas[component] > min_area
            max_gap = min((1 if area_fraction < 0.1 else 1.5) * area_fraction**0.5, 0.6) * body_height
            return is_solid and not horizontal_gap and vertical_gap <= max_gap
        max_gap = min(1.5 * area_fraction**0.5, 0.4) * body_height if area_fraction > 0.004 else 0
        return max(horizontal_gap, vertical_gap) <= max_gap

    while body_parts := [component for component in remaining if is_body_part(component)]:
        for component in body_parts:
            remaining.remove(component)
            x, y, w, h = boxes[component]
            if areas[component] > MIN_PART_FRACTION * body_area:  # else a chain of specks would extend the box
                body_box = [min(body_box[0], x), min(body_box[1], y), max(body_box[2], x + w), max(body_box[3], y + h)]
                body_area += areas[component]
    if not remaining:
        return frame, 0
    cleaned = frame.copy()
    for component in remaining:
        cv2.drawContours(cleaned, contours, component, (0,), cv2.FILLED, offset=(left, top))
    return cleaned, len(remaining)


def is_aligned(frames: list[Pixels]) -> bool:
    """Return whether the frames have a standard shape, with the foreground centred and at full height."""
    if len({frame.shape for frame in frames}) != 1 or frames[0].shape not in ALIGNED_SHAPES:
        return False
    height, width = frames[0].shape
    nonblank_frames = [frame for frame in frames if frame.any()]
    if not nonblank_frames:
        return False
    heights = [len(crop_rows(frame)) for frame in nonblank_frames]
    offsets = [abs(np.average(np.arange(width), weights=frame.sum(0)) - width / 2) for frame in nonblank_frames]
    return bool(np.median(heights) >= 0.9 * height and np.median(offsets) <= height / 16)


def resize_to_standard(frame: Pixels) -> Pixels:
    """Return an aligned frame of any of ``ALIGNED_SHAPES`` as 64 x 64, padding cropped columns with zeros."""
    height, width = frame.shape
    if height != SIZE:
        frame = np.asarray(cv2.resize(frame, (width * SIZE // height, SIZE), interpolation=cv2.INTER_AREA))
    margin = (SIZE - frame.shape[1]) // 2
    return np.pad(frame, ((0, 0), (margin, margin))) if margin else frame
