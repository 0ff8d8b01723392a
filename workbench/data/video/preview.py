"""A track's preview image: video frames with the mask drawn on them, above one row of segmentation stages."""

from collections.abc import Sequence

import cv2
import numpy as np

from workbench.data.alignment import Pixels
from workbench.data.video.decoding import FRAME_RATE, encode_jpeg
from workbench.data.video.detections import Detection

STAGES = ("video", "scores", "mask", "silhouette")
PANEL_SIDE = 160
PREVIEW_WIDTH = len(STAGES) * PANEL_SIDE
MIN_FRAME_COUNT = 6
KEPT_COLOR, DROPPED_COLOR = (255, 170, 0), (0, 110, 255)  # BGR: blue and orange


def _decode_image(content: bytes, flags: int) -> Pixels:
    return np.asarray(cv2.imdecode(np.frombuffer(content, np.uint8), flags))


def _fit_panel(image: Pixels) -> Pixels:
    factor = PANEL_SIDE / max(image.shape[:2])
    scaled = np.atleast_3d(cv2.resize(image, None, fx=factor, fy=factor))[:PANEL_SIDE, :PANEL_SIDE]
    top, left = (PANEL_SIDE - scaled.shape[0]) // 2, (PANEL_SIDE - scaled.shape[1]) // 2
    panel = np.zeros((PANEL_SIDE, PANEL_SIDE, 3), np.uint8)
    panel[top : top + scaled.shape[0], left : left + scaled.shape[1]] = scaled
    return panel


def _draw_overlay(detection: Detection, *, is_kept: bool) -> Pixels:
    image, scores = _decode_image(detection.thumbnail, cv2.IMREAD_COLOR), _decode_image(detection.scores, 0)
    left, top, right, bottom = np.array(detection.box) * len(image) / detection.frame_shape[0]
    matrix = np.array([[(right - left) / scores.shape[1], 0, left], [0, (bottom - top) / len(scores), top]])
    mask = cv2.warpAffine(scores, matrix, image.shape[1::-1]) > detection.threshold
    image[mask] = 0.4 * image[mask] + 0.6 * np.array(KEPT_COLOR if is_kept else DROPPED_COLOR)
    seconds = detection.frame_index / FRAME_RATE
    image[:14, :48] //= 4
    cv2.putText(image, f"{seconds:.1f} s", (2, 11), cv2.FONT_HERSHEY_SIMPLEX, 0.38, (255, 255, 255), 1, cv2.LINE_AA)
    return image


def render_preview(detections: Sequence[Detection], kept_detections: Sequence[Detection]) -> bytes:
    """Return a JPEG, ``PREVIEW_WIDTH`` wide. Masks of ``kept_detections`` are blue, and the others orange."""
    candidates = kept_detections or detections
    example = candidates[len(candidates) // 2]
    thumbnail, scores = _decode_image(example.thumbnail, cv2.IMREAD_COLOR), _decode_image(example.scores, 0)
    mask = (scores > example.threshold).astype(np.uint8) * np.uint8(255)
    stage_row = np.hstack([_fit_panel(stage) for stage in (thumbnail, scores, mask, example.silhouette)])

    column_count = PREVIEW_WIDTH // thumbnail.shape[1]
    frame_count = column_count * -(-MIN_FRAME_COUNT // column_count)
    kept_indices = {detection.frame_index for detection in kept_detections}
    dropped_detections = [detection for detection in detections if detection.frame_index not in kept_indices]
    # Kept frames take most tiles even when they are a small part of the track, as when the person mostly stands.
    dropped_count = min(2, len(dropped_detections)) if kept_detections else frame_count
    samples = [
        group[int((index + 0.5) * len(group) / count)]
        for group, count in ((dropped_detections, dropped_count), (kept_detections, frame_count - dropped_count))
        for index in range(count)
    ]
    tiles = [
        _draw_overlay(sample, is_kept=sample.frame_index in kept_indices)
        for sample in sorted(samples, key=lambda sample: sample.frame_index)
    ]
    rows = []
    for start in range(0, frame_count, column_count):
        row = np.hstack(tiles[start : start + column_count])
        rows.append(np.pad(row, ((0, 2), (0, PREVIEW_WIDTH - row.shape[1]), (0, 0))))
    return encode_jpeg(np.vstack([*rows, stage_row]))
