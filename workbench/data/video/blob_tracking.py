"""Track the largest connected foreground region through per-pixel scores. It supports one person at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from workbench.data.alignment import Pixels, align, remove_specks
from workbench.data.video.detections import MAX_TRACK_FRAMES, Box, Detection, Tracklet, encode_scores
from workbench.data.video.quality import MULTIPLE_REGIONS, compute_template_iou, find_blob_defect
from workbench.data.video.segmentation import NOISE_THRESHOLD, ScoredFrame
from workbench.data.video.splitting import split_track

MIN_HEIGHT_FRACTION = 0.1  # of the frame
MAX_GAP = 4  # frames
WORKING_HEIGHT = 128
# A low threshold keeps faint clothes and a high one removes shadows, so each tracklet uses the best by template IoU.
THRESHOLDS = (NOISE_THRESHOLD, 45, 64, 90, 128, 180, 240)


class _Blob(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int
    area: int

    @property
    def height(self) -> int:
        return self.bottom - self.top

    def is_adjacent(self, part: "_Blob") -> bool:
        """Return whether ``part`` is above or below this blob, as a detached head, foot or torso is."""
        horizontal_gap = max(self.left - part.right, part.left - self.right)
        vertical_gap = max(self.top - part.bottom, part.top - self.bottom)
        max_gap_fraction = 0.9 if part.area > 0.02 * self.area else 0.05
        return horizontal_gap <= 0.04 * self.height and vertical_gap <= max_gap_fraction * self.height

    def merge_part(self, part: "_Blob") -> "_Blob":
        left, top = min(self.left, part.left), min(self.top, part.top)
        return _Blob(left, top, max(self.right, part.right), max(self.bottom, part.bottom), self.area + part.area)


@dataclass
class _Region:
    """The scores around the largest blob of one frame, resized so that the blob is ``WORKING_HEIGHT`` tall."""

    frame_index: int
    frame_shape: tuple[int, ...]
    thumbnail: bytes
    box: Box
    center_x: float
    scores: Pixels
    origin: tuple[int, int]  # (x, y) of ``scores`` in the frame
    secondary_score: int  # of a second upright blob; 0 if there is none
    heading: complex = 0


def _find_blobs(scores: Pixels) -> list[_Blob]:
    mask = cv2.morphologyEx((scores > NOISE_THRESHOLD).view(np.uint8), cv2.MORPH_OPEN, np.ones((2, 2), np.uint8))
    components = cv2.connectedComponentsWithStats(mask)[2][1:]
    min_height = MIN_HEIGHT_FRACTION * len(scores)
    components = components[components[:, 4] > (min_height / 4) ** 2]
    blobs: list[_Blob] = []
    for left, top, width, height, area in components[np.argsort(-components[:, 4])][:40].tolist():
        part = _Blob(left, top, left + width, top + height, area)
        for index, blob in enumerate(blobs):
            if blob.is_adjacent(part):
                blobs[index] = blob.merge_part(part)
                break
        else:
            blobs.append(part)
    upright_blobs = [blob for blob in blobs if blob.height >= min_height and blob.area > 0.06 * blob.height**2]
    return sorted(upright_blobs, key=lambda blob: -blob.area)


def _extract_region(scored_frame: ScoredFrame) -> _Region | None:
    frame, scores = scored_frame
    if not (blobs := _find_blobs(scores)):
        return None
    blob = blobs[0]
    secondary_scores = [
        int(np.percentile(scores[other.top : other.bottom, other.left : other.right], 90))
        for other in blobs[1:]
        if other.height > max(0.35 * blob.height, other.right - other.left) and other.area > 0.1 * blob.area
    ]
    margin = blob.height // 12 + 2
    top, left = max(blob.top - margin, 0), max(blob.left - margin, 0)
    crop = scores[top : blob.bottom + margin, left : blob.right + margin]
    center_x = left + float(np.average(np.arange(crop.shape[1]), weights=np.square((crop > NOISE_THRESHOLD).sum(0))))
    zoom = WORKING_HEIGHT / blob.height
    interpolation = cv2.INTER_LINEAR if zoom > 0.5 else cv2.INTER_AREA
    crop = np.asarray(cv2.resize(crop, None, fx=zoom, fy=zoom, interpolation=interpolation))
    box, secondary_score = Box(*blob[:4]), max(secondary_scores, default=0)
    return _Region(frame.index, scores.shape, frame.thumbnail, box, center_x, crop, (left, top), secondary_score)


def _threshold_regions(regions: Iterable[_Region], threshold: int) -> Iterator[Detection]:
    for region in regions:
        mask = cv2.threshold(region.scores, threshold, 255, cv2.THRESH_BINARY)[1]
        mask = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (3, 5)))
        mask = remove_specks(np.asarray(cv2.medianBlur(mask, 3)))[0]
        if (silhouette := align(mask)) is None:
            continue
        x, y, width, height = cv2.boundingRect(mask)
        corners = np.array([(x, y), (x + width, y + height)]) * region.box.height / WORKING_HEIGHT + region.origin
        yield Detection(
            region.frame_index,
            region.frame_shape,
            region.thumbnail,
            Box(*corners.ravel().tolist()),
            region.center_x,
            encode_scores(region.scores[y : y + height, x : x + width]),
            threshold,
            silhouette,
            is_truncated=bool(corners.min() < 1 or (corners + 1 > region.frame_shape[::-1]).any()),
        )


def _select_threshold(regions: list[_Region]) -> int:
    samples = regions[:: max(len(regions) // 24, 1)]

    def compute_mean_iou(threshold: int) -> float:
        clip = [item.silhouette for item in _threshold_regions(samples, threshold) if not item.is_truncated]
        return float(compute_template_iou(np.stack(clip)).mean()) if len(clip) > len(samples) / 5 else 0.0

    return max(THRESHOLDS, key=compute_mean_iou)


def _has_secondary_blob(regions: list[_Region]) -> bool:
    """Return whether a second blob scores nearly as high as the first. A shadow on a wall scores lower."""
    if not any(region.secondary_score for region in regions):
        return False
    primary_score = np.median([np.percentile(region.scores, 90) for region in regions])
    min_score = min(1.5 * _select_threshold(regions), 0.7 * primary_score)
    return sum(region.secondary_score > min_score for region in regions) > MAX_GAP


def _group_regions(scored_frames: Iterable[ScoredFrame]) -> Iterator[list[_Region]]:
    regions: list[_Region] = []
    gap = 0
    for region in map(_extract_region, scored_frames):
        gap = 0 if region else gap + 1
        if region:
            regions.append(region)
        if regions and (gap >= MAX_GAP or len(regions) >= MAX_TRACK_FRAMES):
            yield regions
            regions = []
    if regions:
        yield regions


def track_blobs(scored_frames: Iterable[ScoredFrame], *, is_subtraction: bool) -> Iterator[Tracklet]:
    """Yield one tracklet for each pass of the walker. ``is_subtraction`` adds checks for shadows and low contrast."""
    for track in _group_regions(scored_frames):
        # With two blobs in view the largest can switch between people, so the whole track is rejected.
        is_ambiguous = _has_secondary_blob(track)
        for regions in [track] if is_ambiguous else split_track(track):
            detections = list(_threshold_regions(regions, _select_threshold(regions)))
            if is_ambiguous:
                yield Tracklet(detections, MULTIPLE_REGIONS)
            else:
                yield Tracklet(detections, find_blob_defect(detections, is_subtraction=is_subtraction))
