"""Convert a video to one aligned clip for each pass of each walker, and report everything that is dropped."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from workbench.data.alignment import Pixels
from workbench.data.records import Clip, Prepared, ReportRecord
from workbench.data.video import quality, segmentation
from workbench.data.video.blob_tracking import track_blobs
from workbench.data.video.decoding import VideoReader
from workbench.data.video.detections import Defect, Detection, Tracklet
from workbench.data.video.pose import Floats
from workbench.data.video.pose_tracking import PoseTracker, compute_color_distance
from workbench.data.video.preview import render_preview
from workbench.data.video.segmenters import POSE, Segmenter, resolve_segmenter
from workbench.data.video.splitting import classify_direction, split_track

POSE_MAX_SIDE, BLOB_MAX_SIDE = 960, 720  # pixels
MIN_FRAME_COUNT = 12  # at 25 Hz: about one step
MIN_DETECTION_COUNT = 8  # of a slow source; false positives are shorter
MIN_TEMPLATE_IOU = 0.5
MAX_FILLED_GAP = 6  # frames
# Tracklets are of one walker only within these limits.
MAX_COLOR_DISTANCE, MIN_HEIGHT_RATIO, MAX_SHARED_FRAMES = 14, 0.5, 5

UNDECODABLE = Defect("undecodable_video", "empty, truncated or not a video that can be decoded")
NO_PERSON = Defect("no_person", "nobody was found walking in this video")
MOVING_CAMERA = Defect("moving_camera", 'a moving camera, which needs segmenter="pose"')
TOO_SHORT = Defect("short_track", f"the person is in view for fewer than {MIN_FRAME_COUNT} frames")
# Reasons to drop a frame, in order of precedence.
TRUNCATED = Defect("truncated_body", "the head or legs are outside the frame or hidden")
OCCLUDED = Defect("occluded_body", "the person overlaps another")
ISOLATED = Defect("isolated_frames", "the whole person is visible only for a moment")
STANDING = Defect("standing", "the person is standing, not walking")
OUTLIER = Defect("outlier_mask", "the mask is unlike those of the neighboring frames")


@dataclass
class _Sequence:
    """A tracklet after frame selection. It holds no per-frame data but ``clip``, which is None if it is dropped."""

    track_id: int
    start_index: int
    stop_index: int
    height: float
    prominence: float
    appearance: Floats | None
    preview: bytes
    clip: Pixels | None = None
    direction: str = ""
    defects: list[Defect] = field(default_factory=list)


def _count_repeats(detections: Sequence[Detection]) -> list[int]:
    """Return each detection's duration in frames at 25 Hz. Short gaps are filled, which preserves the pace."""
    gaps = np.diff([detection.frame_index for detection in detections]).tolist()
    typical_gap = min(int(np.median(gaps or [1])), MAX_FILLED_GAP)
    return [gap if gap <= MAX_FILLED_GAP else typical_gap for gap in gaps] + [typical_gap]


def _is_long_enough(detections: Sequence[Detection]) -> bool:
    return len(detections) >= MIN_DETECTION_COUNT and sum(_count_repeats(detections)) >= MIN_FRAME_COUNT


def _find_isolated_frames(detections: Sequence[Detection]) -> NDArray[np.bool_]:
    """Flag short runs between long gaps. They are usually frames of a partial body that the other checks missed."""
    indices = np.array([detection.frame_index for detection in detections])
    runs = np.split(indices, 1 + np.flatnonzero(np.diff(indices) > MAX_FILLED_GAP))
    return np.repeat([run[-1] - run[0] < MAX_FILLED_GAP for run in runs], [len(run) for run in runs])


def _select_frames(detections: list[Detection]) -> tuple[list[Detection], dict[Defect, int]]:
    """Return the usable detections, and the number dropped for each reason."""
    dropped_counts = {}
    for defect, find_frames in (
        (TRUNCATED, lambda items: [item.is_truncated for item in items]),
        (OCCLUDED, lambda items: [item.is_occluded for item in items]),
        (ISOLATED, _find_isolated_frames),
        (STANDING, quality.find_standing_frames),
        (OUTLIER, quality.find_outlier_frames),
    ):
        if detections and (is_dropped := np.asarray(find_frames(detections))).any():
            dropped_counts[defect] = int(is_dropped.sum())
            detections = list(compress(detections, ~is_dropped))
    return detections, dropped_counts


def _create_sequence(tracklet: Tracklet) -> _Sequence:
    detections, defect, track_id = tracklet
    selected, dropped_counts = _select_frames(detections)
    if not defect and not _is_long_enough(selected):
        defect = max(dropped_counts, key=dropped_counts.__getitem__, default=TOO_SHORT)
    if not defect and quality.compute_template_iou(quality.stack_silhouettes(selected)).mean() < MIN_TEMPLATE_IOU:
        defect = quality.NOT_A_PERSON
    # A truncated walker still counts, or a passer-by would become the main walker of a video that is framed too close.
    prominence = sum(item.box.height**2 for item in selected)
    prominence += sum(item.box.height**2 for item in detections if item.is_truncated) / 4
    appearances = [item.appearance for item in selected or detections if item.appearance is not None]
    sequence = _Sequence(
        track_id,
        detections[0].frame_index,
        detections[-1].frame_index,
        float(np.percentile([item.box.height for item in detections], 90)),
        prominence,
        np.median(appearances, axis=0) if appearances else None,
        render_preview(detections, [] if defect else selected),
    )
    if defect:
        sequence.defects = [defect]
    else:
        sequence.clip = np.repeat(quality.stack_silhouettes(selected), _count_repeats(selected), axis=0)
        sequence.direction = classify_direction(selected)
        sequence.defects = [
            Defect(code, f"{count} of {len(detections)} frames removed: {reason}")
            for (code, reason), count in dropped_counts.items()
        ]
    return sequence


def _are_concurrent(first: _Sequence, second: _Sequence) -> bool:
    return min(first.stop_index, second.stop_index) - max(first.start_index, second.start_index) > MAX_SHARED_FRAMES


def _are_similar(first: _Sequence, second: _Sequence) -> bool:
    if first.appearance is None or second.appearance is None:
        return False
    is_same_size = MIN_HEIGHT_RATIO < first.height / second.height < 1 / MIN_HEIGHT_RATIO
    return is_same_size and compute_color_distance(first.appearance, second.appearance) <= MAX_COLOR_DISTANCE


def _group_by_walker(sequences: list[_Sequence]) -> list[list[_Sequence]]:
    """Return each walker's sequences. The main walker, who is largest in the frame for longest, is first.

    Tracks of similar size and color are of one walker, unless two people of that description are in view at once.
    """
    groups: list[list[_Sequence]] = []
    kept_sequences = sorted((item for item in sequences if item.clip is not None), key=lambda item: item.start_index)
    for sequence in sorted(sequences, key=lambda sequence: -sequence.prominence):
        matches = [group for group in groups if any(other.track_id == sequence.track_id for other in group)]
        similar = [other for other in kept_sequences if _are_similar(sequence, other)]
        if not any(_are_concurrent(*pair) for pair in pairwise(similar)):
            matches += [group for group in groups if _are_similar(sequence, group[0])]
        if matches:
            matches[0].append(sequence)
        else:
            groups.append([sequence])
    return sorted(groups, key=lambda group: -sum(sequence.prominence for sequence in group))


def collect_walks(tracklets: Iterable[Tracklet], video_path: str) -> Prepared:
    """Return the clips, report records and previews of ``tracklets``, numbered with the main walker's clips first."""
    sequences = [_create_sequence(tracklet) for tracklet in tracklets if _is_long_enough(tracklet.detections)]
    entries = [(walker, sequence) for walker, group in enumerate(_group_by_walker(sequences), 1) for sequence in group]
    entries.sort(key=lambda entry: (entry[1].clip is None, entry[0], entry[1].start_index))
    prepared = Prepared()
    for crossing, (walker, sequence) in enumerate(entries, 1):
        path, action = f"{video_path}#{crossing}", "dropped" if sequence.clip is None else "repaired"
        prepared.previews[path] = sequence.preview
        prepared.notes += [ReportRecord(path, action, reason, code) for code, reason in sequence.defects]
        if sequence.clip is not None:
            mean_iou = round(float(quality.compute_template_iou(sequence.clip).mean()), 3)
            extras = {"video": video_path, "crossing": crossing, "direction": sequence.direction, "quality": mean_iou}
            prepared.clips.append(Clip(path, sequence.clip, extras=extras | ({"walker": walker} if walker > 1 else {})))
    return prepared


def _track_poses(reader: VideoReader) -> Iterator[Tracklet]:
    for track_id, track in enumerate(PoseTracker().track_people(reader)):
        yield from (Tracklet(detections, track_id=track_id) for detections in split_track(track))


def prepare_video(file: Path, path: str, segmenter: Segmenter | None) -> Prepared:
    """Extract the walks of the video ``file``, which the report calls ``path``."""
    segmenter = resolve_segmenter(segmenter)
    reader = VideoReader(file, path, BLOB_MAX_SIDE)
    subtractor = segmentation.BackgroundSubtractor()
    if callable(segmenter):
        tracklets = track_blobs(segmentation.apply_segmenter(reader, segmenter), is_subtraction=False)
    elif segmentation.is_mask_video(reader):
        tracklets = track_blobs(segmentation.threshold_mask_frames(reader), is_subtraction=False)
    elif segmenter == POSE:
        reader = VideoReader(file, path, POSE_MAX_SIDE)
        tracklets = _track_poses(reader)
    else:
        tracklets = track_blobs(subtractor.score_frames(reader), is_subtraction=True)
    prepared = collect_walks(tracklets, path)

    defects = []
    if not reader.decoded_count:
        defects.append(UNDECODABLE)
    elif subtractor.camera_motion > (segmentation.MIN_PAN if prepared.clips else segmentation.MIN_SHAKE):
        defects.append(MOVING_CAMERA)
    elif not prepared.previews:
        defects.append(NO_PERSON)
    if reader.decoded_count and reader.missing_count:
        reason = f"{reader.missing_count} declared frames cannot be decoded, so the file may be truncated or damaged"
        defects.append(Defect("damaged_video", reason))
    prepared.notes += [ReportRecord(path, "dropped", reason, code) for code, reason in defects]
    return prepared
