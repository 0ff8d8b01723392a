"""Check that silhouettes show a whole, walking person. Alignment scales any mask to 64 rows, so it hides defects."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from workbench.data.alignment import Pixels
from workbench.data.video.decoding import FRAME_RATE
from workbench.data.video.detections import Defect, Detection

TORSO_ROWS, HEAD_ROWS, THIGH_ROWS, LEG_ROWS, GROUND_ROWS = np.s_[12:32, 0:7, 32:48, 40:64, 55:64]
MIN_BLOB_IOU = 0.64
MIN_SHADOWED_IOU, MIN_SHADOW_THRESHOLD = 0.72, 90  # a threshold that removes a shadow also erodes the limbs
# Leg motion is the fraction of leg pixels that move by more than one pixel within half a second.
MIN_LEG_MOTION, MAX_STANDING_MOTION = 0.012, 0.03
MOTION_LAG, SLOW_MOTION_LAG = FRAME_RATE // 2, 2 * FRAME_RATE

MULTIPLE_REGIONS = Defect(
    "multiple_regions",
    "a second foreground region, from two walkers, a strong shadow, camera drift or a person who stays in one "
    'position; segmenter="pose" handles these',
)
NOT_A_PERSON = Defect("malformed_mask", "the mask is not shaped like one upright person")


def _flatten_masks(clip: Pixels) -> NDArray[np.float32]:
    return (clip > 127).reshape(len(clip), -1).astype(np.float32)


@cache
def _load_templates() -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return flattened 32 x 32 masks of synthetic walkers, from every azimuth and stride phase, and their areas."""
    with np.load(Path(__file__).with_name("templates.npz")) as archive:
        templates = np.unpackbits(archive["packed_masks"], axis=1).astype(np.float32)
    return templates, templates.sum(1)


def compute_template_iou(clip: Pixels) -> NDArray[np.float32]:
    """Return each frame's intersection over union with the nearest template."""
    masks = _flatten_masks(clip[:, ::2, ::2])
    templates, template_areas = _load_templates()
    intersection = masks @ templates.T
    return (intersection / (masks.sum(1)[:, None] + template_areas - intersection)).max(1)


def stack_silhouettes(detections: Sequence[Detection]) -> Pixels:
    return np.stack([detection.silhouette for detection in detections])


def find_outlier_frames(detections: Sequence[Detection], *, window: int | None = 15) -> NDArray[np.bool_]:
    """Flag masks whose height, shape or torso area is unlike those of ``window`` neighbors (None: of all frames)."""

    def compute_baseline(values: NDArray[np.number], percentile: int) -> NDArray[np.floating]:
        if window is None:
            return np.asarray(np.percentile(values, percentile))
        return np.asarray(ndimage.percentile_filter(values, percentile, window, mode="mirror"))

    clip, heights = stack_silhouettes(detections), np.array([detection.box.height for detection in detections])
    iou, torso_areas = compute_template_iou(clip), (clip[:, TORSO_ROWS] > 127).sum((1, 2))
    return np.asarray(
        (np.abs(np.log(heights / ndimage.median_filter(heights, 11, mode="nearest"))) > 0.1)
        | (iou < compute_baseline(iou, 50) - 0.12)
        | (torso_areas > 1.45 * compute_baseline(torso_areas, 35))
    )


def find_standing_frames(detections: Sequence[Detection]) -> NDArray[np.bool_]:
    """Flag frames in which the legs are still. Position is no evidence, because of treadmills and moving cameras."""
    clip, indices = stack_silhouettes(detections), np.array([detection.frame_index for detection in detections])
    legs = _flatten_masks(clip[:, LEG_ROWS])
    exterior = 1 - _flatten_masks(ndimage.maximum_filter(clip, (1, 3, 3))[:, LEG_ROWS])
    moved_counts, areas = legs @ exterior.T, legs.sum(1)
    differences = (moved_counts + moved_counts.T) / np.maximum(areas[:, None] + areas, 1)
    lags = indices - indices[:, None]

    def measure_motion(max_lag: int) -> NDArray[np.floating]:
        # The minimum of both sides is low up to the last standing frame. Near an end, only one side is complete.
        before = np.max(differences, 1, where=(lags < 0) & (lags >= -max_lag), initial=0)
        after = np.max(differences, 1, where=(lags > 0) & (lags <= max_lag), initial=0)
        is_near_start, is_near_end = indices - indices[0] < max_lag, indices[-1] - indices < max_lag
        return np.minimum(
            np.where(is_near_start, np.maximum(before, after), before),
            np.where(is_near_end, np.maximum(before, after), after),
        )

    motion = measure_motion(MOTION_LAG)
    is_standing = motion < np.clip(0.15 * np.percentile(motion, 95), MIN_LEG_MOTION, MAX_STANDING_MOTION)
    if np.percentile(motion, 90) < 0.06 and np.percentile(measure_motion(SLOW_MOTION_LAG), 15) > 0.02:
        return np.zeros(len(detections), bool)  # slow but continuous: slow motion from the front or the back
    # A majority vote removes a pause within a step, and a twitch while standing.
    neighbors = np.abs(lags) <= MOTION_LAG
    return np.asarray((neighbors & is_standing).sum(1) > neighbors.sum(1) / 2)


def find_blob_defect(detections: Sequence[Detection], *, is_subtraction: bool) -> Defect | None:
    """Return the defect of masks that have no landmarks. ``is_subtraction`` adds those of shadows and low contrast."""
    if not (detections := [detection for detection in detections if not detection.is_truncated]):
        return None
    clip = stack_silhouettes(detections)
    widths = (clip > 127).sum(2)
    torso_widths, thigh_widths = np.sort(widths[:, TORSO_ROWS]), np.sort(widths[:, THIGH_ROWS])
    if is_subtraction and np.mean(widths[:, GROUND_ROWS].max(1) > 36) > 0.3:
        return Defect("ground_shadow", "a shadow on the ground is connected to the feet")
    if is_subtraction and np.mean(torso_widths[:, 4] < 0.45 * thigh_widths[:, 4]) > 0.25:
        return Defect("missing_torso", "the torso has too little contrast with the background or with a shadow")
    head_ratio = np.median(widths[:, HEAD_ROWS].mean(1) / np.maximum(torso_widths[:, 10], 1))
    if head_ratio > (0.85 if is_subtraction else 0.92):
        return Defect("missing_head", "the mask has no head and shoulders")
    if is_subtraction and find_outlier_frames(detections, window=None).mean() > 0.2:
        return Defect("unstable_mask", "parts of the body, or a shadow, appear and disappear")
    is_shadowed = is_subtraction and detections[0].threshold >= MIN_SHADOW_THRESHOLD
    return (
        NOT_A_PERSON
        if compute_template_iou(clip).mean() < (MIN_SHADOWED_IOU if is_shadowed else MIN_BLOB_IOU)
        else None
    )
