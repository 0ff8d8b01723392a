"""Per-pixel foreground scores, from background subtraction, a user's function or a video that contains masks."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise

import cv2
import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.data.alignment import Pixels
from workbench.data.decoding import convert_to_grayscale
from workbench.data.video.decoding import Frame, downscale_image
from workbench.data.video.segmenters import SegmenterFunction

ScoredFrame = tuple[Frame, Pixels]

NOISE_THRESHOLD = 32  # scores are scaled so that this is just above the noise
NOISE_MARGIN, MIN_DIFFERENCE = 4.5, 12
CHUNK_FRAMES = 400  # per background estimate, which bounds memory and follows slow changes of lighting
BACKGROUND_SAMPLE_COUNT = 33
MIN_SHAKE, MIN_PAN = 0.007, 0.02  # shift between sampled frames, as a fraction of the frame's longer side
MASK_TOLERANCE = 48  # gray levels of compression noise in a mask video


def _estimate_scene_shift(before: Pixels, after: Pixels) -> float:
    """Return the optical flow that most textured points reach, which a walker alone cannot cause."""
    height, width = before.shape
    grid = np.stack(np.meshgrid(np.linspace(8, width - 8, 16), np.linspace(8, height - 8, 12)), -1).reshape(-1, 1, 2)
    start = grid.astype(np.float32)
    end, is_tracked, _ = cv2.calcOpticalFlowPyrLK(
        before, after, start, start.copy(), winSize=(13, 13), minEigThreshold=3e-4
    )
    shifts = np.sort(np.linalg.norm(end - start, axis=-1)[is_tracked > 0])[::-1]
    rank = int(max(0.7 * len(shifts), 0.25 * len(grid)))
    return float(shifts[rank]) / max(height, width) if rank < len(shifts) else 0.0


def _estimate_camera_motion(images: Sequence[Pixels]) -> float:
    grays = [np.asarray(cv2.cvtColor(downscale_image(image, 240), cv2.COLOR_BGR2GRAY), np.uint8) for image in images]
    return float(np.median([_estimate_scene_shift(*pair) for pair in pairwise(grays)] or [0]))


def _compute_scores(image: Pixels, background: Pixels) -> Pixels:
    """Return the maximum difference over the color channels, compensated for exposure and scaled by the noise."""
    exposure = float(np.median((image[::8, ::8] + np.float32(8)) / (background[::8, ::8] + np.float32(8))))
    blue, green, red = cv2.split(cv2.absdiff(image, cv2.convertScaleAbs(background, alpha=exposure)))
    difference = cv2.GaussianBlur(cv2.max(cv2.max(blue, green), red), (3, 3), 0)
    noise = float(np.median(np.asarray(difference)[::4, ::4]))
    gain = NOISE_THRESHOLD / max(NOISE_MARGIN * noise, MIN_DIFFERENCE)
    return np.asarray(cv2.convertScaleAbs(difference, alpha=gain))


class BackgroundSubtractor:
    """Scores each frame against the median of its chunk. ``camera_motion`` is the maximum over the chunks so far."""

    def __init__(self) -> None:
        self.camera_motion = 0.0

    def score_frames(self, frames: Iterable[Frame]) -> Iterator[ScoredFrame]:
        """Yield scored frames until the video ends or the camera pans."""
        samples: deque[Pixels] = deque(maxlen=BACKGROUND_SAMPLE_COUNT)
        frames = iter(frames)
        while chunk := list(islice(frames, CHUNK_FRAMES)):
            span = CHUNK_FRAMES if samples else len(chunk)  # a short last chunk keeps samples of the previous one
            samples.extend(frame.image for frame in chunk[:: max(span // BACKGROUND_SAMPLE_COUNT, 1)])
            motion = _estimate_camera_motion([frame.image for frame in chunk[::10]])
            self.camera_motion = max(self.camera_motion, motion)
            if motion > MIN_PAN:
                return
            background = np.sort(np.stack(samples, axis=-1), kind="stable")[..., len(samples) // 2].copy()
            yield from ((frame, _compute_scores(frame.image, background)) for frame in chunk)


def apply_segmenter(frames: Iterable[Frame], segmenter: SegmenterFunction) -> Iterator[ScoredFrame]:
    for frame in frames:
        mask = np.squeeze(segmenter(np.ascontiguousarray(frame.image[..., ::-1])))
        if mask.shape[:2] != frame.image.shape[:2] or mask.dtype.kind not in "buif":
            raise WorkbenchError(
                f"segmenter returned shape {mask.shape} and dtype {mask.dtype} for a frame of shape "
                f"{frame.image.shape}. Return a mask of the frame's height and width, True or above 0.5 on the person."
            )
        gray = convert_to_grayscale(mask)
        yield frame, (gray > max(float(gray.max()), 1) / 2).astype(np.uint8) * np.uint8(255)


def _subtract_background_level(image: Pixels) -> tuple[Pixels, int]:
    """Return the difference from a black or white background, whichever is closer to the median, and its maximum."""
    difference = convert_to_grayscale(255 - image if np.median(image[::8, ::8]) > 127 else image)
    return difference, int(difference.max())


def threshold_mask_frames(frames: Iterable[Frame]) -> Iterator[ScoredFrame]:
    for frame in frames:
        difference, peak = _subtract_background_level(frame.image)
        mask = (difference > max(peak // 2, MASK_TOLERANCE)).view(np.uint8) * np.uint8(255)
        if mask[:2].any() and mask[-2:].any():  # a mask that was cropped to its height is not truncated
            mask = np.pad(mask, 4)
            frame = Frame(frame.index, np.dstack([mask] * 3))
        yield frame, mask


def is_mask_video(frames: Iterable[Frame]) -> bool:
    """Return whether every frame has two levels, apart from edges. An ordinary video fails on its first frame."""
    has_foreground = False
    for frame in frames:
        difference, peak = _subtract_background_level(frame.image)
        if peak <= MASK_TOLERANCE:
            continue
        is_foreground = difference > peak - 2 * MASK_TOLERANCE
        is_intermediate = (difference > MASK_TOLERANCE // 2) & ~is_foreground
        interior_count = np.count_nonzero(cv2.erode(is_intermediate.view(np.uint8), np.ones((5, 5))))
        if interior_count > 0.01 * is_foreground.sum() or np.median(difference[::8, ::8]) > MASK_TOLERANCE // 2:
            return False
        has_foreground = True
    return has_foreground
