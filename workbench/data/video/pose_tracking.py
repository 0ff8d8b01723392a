"""Track several people with the pose model.

The landmark model follows each person from frame to frame. New people are searched for only in every few frames,
and each new track is then extended backwards through a buffer of recent frames.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import cv2
import numpy as np
from numpy.typing import NDArray

from workbench.data.alignment import Pixels, align
from workbench.data.video.decoding import Frame, downscale_image
from workbench.data.video.detections import MAX_TRACK_FRAMES, Box, Detection, encode_scores
from workbench.data.video.pose import (
    ANKLES,
    HEAD,
    HEAD_TOP,
    HIP_CENTER,
    HIPS,
    KNEES,
    LANDMARK_SIDE,
    ROI_SCALE,
    SHOULDERS,
    Floats,
    Pose,
    PoseModel,
    Roi,
)
from workbench.data.video.quality import compute_template_iou

SEARCH_INTERVAL = 8  # frames; doubled while every track is observed
BUFFER_LENGTH = 40  # frames
MAX_GAP = 20  # frames for which a lost track is extrapolated
MAX_BACKWARD_GAP = 3
MAX_TRACK_COUNT = 4  # each track costs one model call per frame, so the tallest people take precedence
MAX_PROPOSAL_COUNT = 3  # per search
MIN_HEIGHT_PIXELS = 32
MIN_ROI_MARGIN = 1.5  # side of the region of interest over the mask's height; a smaller one crops heads
MAX_COLOR_CHANGE = 30  # CIELAB distance from a track's running mean
MIN_DUPLICATE_OVERLAP, MIN_OCCLUSION_OVERLAP = 0.6, 0.1
MIN_DEPTH_OFFSET = 0.04  # body heights
MASK_THRESHOLD = 127
HEAD_LOGIT_BIAS = 2.5  # hair often has low contrast, and a lost head rescales the whole aligned silhouette
MIN_PERSON_IOU = 0.42
MIN_SHOULDER_DEPTH, MAX_HEAD_WIDTH = 0.185, 0.22  # fractions of the mask's height


@dataclass
class _Observation:
    detection: Detection
    roi: Roi  # fitted to this pose, for the next frame
    appearance: Floats
    mask: Pixels  # inside detection.box

    @property
    def position(self) -> Floats:
        return np.array(self.roi[:2])


def _measure_appearance(pose: Pose) -> Floats:
    """Return the median CIELAB color along the torso and along the thighs, with shape (2, 3)."""
    points = (pose.landmarks - pose.roi.origin) * LANDMARK_SIDE / pose.roi.side
    shoulders, hips, knees = points[SHOULDERS], points[HIPS], points[KNEES]
    torso = np.linspace(shoulders, hips, 12)[2:-2]
    torso = 0.8 * torso + 0.2 * torso[:, ::-1]  # inset, because the landmarks are on the outline
    samples = np.stack([torso, np.linspace(hips, knees, 12)[3:-1]]).reshape(2, -1, 2)
    columns, rows = np.clip(samples, 0, LANDMARK_SIDE - 1).astype(int).transpose(2, 0, 1)
    colors = np.median(pose.crop[rows, columns], axis=1).astype(np.float32) / 255
    return np.asarray(cv2.cvtColor(colors[None], cv2.COLOR_BGR2Lab)[0])


def compute_color_distance(first: Floats, second: Floats) -> float:
    """Return the mean CIELAB distance of two appearances. Lightness has half weight, as exposure and shade vary."""
    return float(np.linalg.norm((first - second) * (0.5, 1, 1), axis=1).mean())


def _measure_heading(pose: Pose) -> complex:
    left, right = pose.world_landmarks[SHOULDERS] + pose.world_landmarks[HIPS]
    x, _, z = left - right
    return complex(z, x) / max(float(np.hypot(x, z)), 1e-6)


def _is_truncated(pose: Pose, mask: Pixels, box: Box, frame_shape: tuple[int, ...]) -> bool:
    """Return whether the frame or the mask lacks the head or a leg. Hair or a toe may touch the frame's border."""
    height, width = frame_shape[:2]
    points = pose.landmarks[HEAD + KNEES + ANKLES]
    head_y, ankle_y = pose.landmarks[HEAD, 1].mean(), pose.landmarks[ANKLES, 1].max()
    if (points < 0).any() or (points > (width, height)).any():
        return True
    if head_y < box.top + 0.03 * box.height or ankle_y > box.bottom + 0.05 * box.height:
        return True
    tolerance = 1 + box.height / 100
    # The model also places landmarks inside the frame for a head or feet that are just outside it.
    if box.top < 2 * tolerance:
        head_width = np.count_nonzero(mask[len(mask) // 9]) / len(mask)
        if pose.landmarks[SHOULDERS, 1].mean() < MIN_SHOULDER_DEPTH * box.height or head_width > MAX_HEAD_WIDTH:
            return True
    if height - box.bottom < tolerance and pose.visibility[ANKLES].max() < 0:
        return True
    borders = (
        (box.left, mask[:, :2].T, 0.1),
        (width - box.right, mask[:, -2:].T, 0.1),
        (height - box.bottom, mask[-2:], 0.15),
    )
    return any(
        gap < tolerance and np.count_nonzero(strip.max(0)) > max_contact * len(mask)
        for gap, strip, max_contact in borders
    )


def _is_upright(pose: Pose, box: Box) -> bool:
    """Return whether the pose could be a walker's. The model also reports presence for some furniture."""
    x, y = pose.landmarks[HIP_CENTER] - pose.landmarks[HEAD].mean(0)
    return bool(y > max(abs(x), 0.15 * box.height) and box.height > 0.8 * box.width)


def _select_body_components(scores: Pixels, points: NDArray[np.int64]) -> Pixels:
    """Return the largest component and those under a landmark. Others are parts of a neighbor or of the scene."""
    _, labels, statistics, _ = cv2.connectedComponentsWithStats((scores > MASK_THRESHOLD).view(np.uint8))
    columns, rows = np.clip(points[:HIP_CENTER], 0, np.array(scores.shape[::-1]) - 1).T
    values = np.zeros(len(statistics), np.uint8)
    values[labels[rows, columns]] = values[1 + statistics[1:, cv2.CC_STAT_AREA].argmax()] = 255
    values[0] = 0
    return values[np.asarray(labels, np.int32)]


def _observe_person(model: PoseModel, frame: Frame, roi: Roi) -> _Observation | None:
    if (pose := model.estimate_pose(frame.image, roi)) is None:
        return None
    scale = roi.side / LANDMARK_SIDE
    frame_corners = (np.array([(0, 0), frame.image.shape[1::-1]]) - roi.origin) / scale
    (left, top), (right, bottom) = np.clip(frame_corners, 0, LANDMARK_SIDE).round().astype(int)
    points = ((pose.landmarks - roi.origin) / scale).clip(0, LANDMARK_SIDE - 1).astype(int)
    head_x, head_y = points[HEAD].mean(0).astype(int)
    pose.logits[:head_y, max(head_x - 16, 0) : head_x + 16] += HEAD_LOGIT_BIAS
    scores = np.clip(pose.logits[top:bottom, left:right] * 16 + MASK_THRESHOLD + 1, 0, 255).astype(np.uint8)
    if not (scores > MASK_THRESHOLD).any():
        return None
    mask = _select_body_components(scores, points - (left, top))
    x, y, width, height = cv2.boundingRect(mask)
    if height * scale < MIN_HEIGHT_PIXELS or (silhouette := align(mask)) is None:
        return None
    corner = roi.origin + np.array([left + x, top + y]) * scale
    box = Box(*corner.tolist(), *(corner + np.array([width, height]) * scale).tolist())
    if not _is_upright(pose, box):
        return None
    mask, scores = (image[y : y + height, x : x + width] for image in (mask, scores))
    scores = np.where(mask, scores, np.minimum(scores, MASK_THRESHOLD))
    hip_center, head_top = pose.landmarks[[HIP_CENTER, HEAD_TOP]]
    side = max(ROI_SCALE * float(np.linalg.norm(head_top - hip_center)), MIN_ROI_MARGIN * box.height)
    appearance = _measure_appearance(pose)
    detection = Detection(
        frame.index,
        frame.image.shape,
        frame.thumbnail,
        box,
        float(hip_center[0]),
        encode_scores(scores),
        MASK_THRESHOLD,
        silhouette,
        _is_truncated(pose, mask, box, frame.image.shape),
        appearance=appearance,
        heading=_measure_heading(pose),
    )
    return _Observation(detection, Roi(hip_center[0], hip_center[1], side), appearance, mask)


def _compute_overlap(first: _Observation, second: _Observation) -> tuple[float, float]:
    """Return the fraction of each mask that the other covers."""
    boxes = np.array([first.detection.box, second.detection.box])
    if (boxes[:, :2].max(0) >= boxes[:, 2:].min(0)).any():
        return 0, 0
    origin, scale = boxes[:, :2].min(0), 64 / (boxes[:, 2:].max(0) - boxes[:, :2].min(0))
    masks = []
    for mask, box in zip((first.mask, second.mask), boxes, strict=True):
        matrix = np.column_stack([np.diag(scale * (box[2:] - box[:2]) / mask.shape[::-1]), (box[:2] - origin) * scale])
        masks.append(cv2.warpAffine(mask, matrix, (64, 64)) > MASK_THRESHOLD)
    intersection, first_area, second_area = (int(mask.sum()) for mask in (masks[0] & masks[1], *masks))
    return intersection / max(first_area, 1), intersection / max(second_area, 1)


class _Track:
    """One person's detections, with a constant-velocity motion model and a running mean of the appearance."""

    def __init__(self, observation: _Observation) -> None:
        self.detections = [observation.detection]
        self.roi, self.frame_index = observation.roi, observation.detection.frame_index
        self.appearance, self.velocity = observation.appearance, np.zeros(2)
        self.ground_y, self.update_count = observation.detection.box.bottom, 0
        self.observation: _Observation | None = observation  # in the current frame

    def predict_roi(self, frame_index: int) -> Roi:
        x, y = self.roi[:2] + self.velocity * (frame_index - self.frame_index)
        return Roi(x, y, self.roi.side)

    def compute_cost(self, observation: _Observation) -> float:
        """Return the mismatch in position, scale and color. Above 1, the observation is of another person."""
        frame_index = observation.detection.frame_index
        frame_gap = abs(frame_index - self.frame_index)
        offset = np.linalg.norm(observation.position - self.predict_roi(frame_index)[:2]) / self.roi.side
        costs = (
            offset / min(0.15 + 0.03 * frame_gap, 0.35),
            abs(np.log(observation.roi.side / self.roi.side)) / 0.45,
            compute_color_distance(observation.appearance, self.appearance) / MAX_COLOR_CHANGE,
        )
        return float(np.linalg.norm(costs))

    def observe_frame(self, model: PoseModel, frame: Frame) -> None:
        observation = _observe_person(model, frame, self.predict_roi(frame.index))
        self.observation = observation if observation and self.compute_cost(observation) <= 1 else None

    def commit_observation(self) -> None:
        if (observation := self.observation) is None:
            return
        detection = observation.detection
        self.detections.append(detection)
        self.update_count += 1
        frame_gap = detection.frame_index - self.frame_index
        predicted_roi = self.predict_roi(detection.frame_index)
        residual = observation.position - predicted_roi[:2]
        if detection.is_occluded:  # the pose may mix two people, so the motion model has most of the weight
            x, y = predicted_roi[:2] + 0.15 * residual
            self.roi = Roi(x, y, 0.95 * self.roi.side + 0.05 * observation.roi.side)
        else:
            gain = max(1 / self.update_count, 0.15)
            self.ground_y += max(gain, 0.3) * (detection.box.bottom - self.ground_y)
            self.velocity += gain * residual / frame_gap
            self.appearance = self.appearance + gain * (observation.appearance - self.appearance)
            self.roi = observation.roi._replace(side=max(observation.roi.side, 0.97 ** abs(frame_gap) * self.roi.side))
        self.frame_index = detection.frame_index


def _resolve_overlaps(tracks: Sequence[_Track]) -> None:
    """Give a person whom two tracks observe to the better match, and flag masks that overlap as occluded."""
    for first, second in combinations(tracks, 2):
        if not (first.observation and second.observation):
            continue
        pairs = [(first, first.observation), (second, second.observation)]
        overlaps = _compute_overlap(first.observation, second.observation)
        for (track, observation), other, overlap in zip(pairs, (second, first), overlaps, strict=True):
            # A person whose feet are higher in the frame is farther away. A very short track is often a false positive.
            is_behind = other.ground_y < track.ground_y - MIN_DEPTH_OFFSET * observation.detection.box.height
            can_occlude = not is_behind and other.update_count >= SEARCH_INTERVAL
            observation.detection.is_occluded |= can_occlude and overlap > MIN_OCCLUSION_OVERLAP
        if min(overlaps) > MIN_DUPLICATE_OVERLAP:
            pairs.sort(key=lambda pair: pair[0].compute_cost(pair[1]))
            pairs[1][0].observation = None


def _propose_moving_regions(frames: Sequence[Frame]) -> list[Roi]:
    """Return upright regions that changed in the last frames. They find people whom the detector misses."""
    images = [frames[-1].image, frames[max(len(frames) - 3, 0)].image]
    current, previous = (cv2.cvtColor(downscale_image(image, 240), cv2.COLOR_BGR2GRAY) for image in images)
    difference = cv2.GaussianBlur(cv2.absdiff(current, previous), (3, 3), 0)
    is_moving = (difference > max(10, 4 * np.median(difference))).view(np.uint8)
    blobs = cv2.connectedComponentsWithStats(cv2.morphologyEx(is_moving, cv2.MORPH_CLOSE, np.ones((13, 7))))[2][1:]
    return [
        Roi(left + width / 2, top + height / 2, MIN_ROI_MARGIN * height)
        for left, top, width, height, _ in blobs[np.argsort(-blobs[:, 4])] * len(images[0]) / len(current)
        if height > max(MIN_HEIGHT_PIXELS, 0.1 * len(images[0]), 0.8 * width)
    ]


def _list_search_windows(height: int, width: int) -> list[Roi]:
    """Return squares that tile the frame along its longer side, in which small people are large enough to detect."""
    side, length = sorted((height, width))
    centers = np.linspace(side / 2, length - side / 2, int(np.ceil(1.3 * length / side)))
    return [Roi(center, side / 2, side) if width > height else Roi(side / 2, center, side) for center in centers]


class PoseTracker:
    def __init__(self) -> None:
        self._model = PoseModel()
        self._frames: deque[Frame] = deque(maxlen=BUFFER_LENGTH)
        self._tracks: list[_Track] = []
        self._recent_detections: deque[Detection] = deque(maxlen=2 * BUFFER_LENGTH * MAX_TRACK_COUNT)
        self._search_count = 0

    def track_people(self, frames: Iterable[Frame]) -> Iterator[list[Detection]]:
        """Yield each person's detections, in frame order, when the track ends."""
        last_search_index = -SEARCH_INTERVAL
        for frame in frames:
            self._frames.append(frame)
            for track in self._tracks:
                track.observe_frame(self._model, frame)
            _resolve_overlaps(self._tracks)
            for track in self._tracks:
                track.commit_observation()
            is_steady = self._tracks and all(track.observation for track in self._tracks)
            if frame.index - last_search_index >= SEARCH_INTERVAL * (2 if is_steady else 1):
                last_search_index = frame.index
                self._search_frame(frame)
            self._tracks.sort(key=lambda track: -track.roi.side)
            for rank, track in enumerate(list(self._tracks)):
                if track.observation:
                    self._recent_detections.append(track.observation.detection)
                if rank >= MAX_TRACK_COUNT or self._is_lost(track, frame):
                    self._tracks.remove(track)
                    yield track.detections
                elif len(track.detections) > MAX_TRACK_FRAMES:
                    yield track.detections[:-1]
                    del track.detections[:-1]
        yield from (track.detections for track in self._tracks)

    @staticmethod
    def _is_lost(track: _Track, frame: Frame) -> bool:
        if track.observation:
            return False
        has_left = not 0 <= track.predict_roi(frame.index).x <= frame.image.shape[1]
        return has_left or frame.index - track.frame_index > min(track.update_count, MAX_GAP)

    def _propose_rois(self, frame: Frame) -> Iterator[Roi]:
        height, width = frame.image.shape[:2]
        windows = _list_search_windows(height, width)
        self._search_count += 1
        yield from self._model.detect_people(frame.image, Roi(width / 2, height / 2, max(height, width)))
        window = windows[self._search_count % len(windows)]
        yield from self._model.detect_people(frame.image, window)
        yield from _propose_moving_regions(self._frames)
        if not self._tracks:
            yield window

    def _search_frame(self, frame: Frame) -> None:
        proposal_count = 0
        for roi in self._propose_rois(frame):
            is_full = len(self._tracks) >= MAX_TRACK_COUNT and roi.side < 1.2 * min(t.roi.side for t in self._tracks)
            if is_full or self._is_tracked(roi.x, roi.y):
                continue
            # A proposal is only approximate, so the region is refined once.
            observation = _observe_person(self._model, frame, roi)
            if observation and not self._is_tracked(*observation.position):
                observation = _observe_person(self._model, frame, observation.roi)
                if observation and not self._is_tracked(*observation.position):
                    self._add_observation(observation)
            if (proposal_count := proposal_count + 1) == MAX_PROPOSAL_COUNT:
                return

    def _is_tracked(self, x: float, y: float) -> bool:
        return any(_contains_point(track.observation.detection, x, y) for track in self._tracks if track.observation)

    def _add_observation(self, observation: _Observation) -> None:
        """Resume the lost track that matches ``observation``, or start a track and extend it backwards."""
        detection = observation.detection
        if not detection.is_truncated and compute_template_iou(detection.silhouette[None])[0] < MIN_PERSON_IOU:
            return
        tracked = [track.observation for track in self._tracks if track.observation]
        if any(min(_compute_overlap(observation, other)) > MIN_OCCLUSION_OVERLAP for other in tracked):
            return
        lost_tracks = [track for track in self._tracks if not track.observation]
        track = min(lost_tracks, key=lambda track: track.compute_cost(observation), default=None)
        if track and track.compute_cost(observation) <= 1:
            track.observation = observation
            track.commit_observation()
            return
        track = _Track(observation)
        for frame in list(self._frames)[-2::-1]:
            track.observe_frame(self._model, frame)
            others = [detection for detection in self._recent_detections if detection.frame_index == frame.index]
            if track.observation and any(_contains_point(other, *track.observation.position) for other in others):
                break
            if not track.observation and track.frame_index - frame.index > MAX_BACKWARD_GAP:
                break
            track.commit_observation()
        track.detections.reverse()
        self._recent_detections.extend(track.detections)
        track.observation, track.roi, track.frame_index = observation, observation.roi, self._frames[-1].index
        self._tracks.append(track)


def _contains_point(detection: Detection, x: float, y: float) -> bool:
    box = detection.box
    return abs(x - detection.center_x) < 0.15 * box.height and box.top < y < box.bottom
