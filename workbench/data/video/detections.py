"""One person in one frame, in the form that every segmenter produces."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from workbench.data.alignment import Pixels
from workbench.data.video.decoding import FRAME_RATE

MAX_TRACK_FRAMES = 60 * FRAME_RATE  # a longer track is emitted in chunks, which bounds memory


class Box(NamedTuple):
    """A bounding box in frame pixels."""

    left: float
    top: float
    right: float
    bottom: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top


@dataclass
class Detection:
    frame_index: int
    frame_shape: tuple[int, ...]
    thumbnail: bytes  # JPEG of the whole frame
    box: Box
    center_x: float
    scores: bytes  # PNG of the foreground scores inside ``box``, for the preview
    threshold: int  # the score above which a pixel is foreground
    silhouette: Pixels  # aligned, 64 x 64
    is_truncated: bool  # part of the body is outside the frame or hidden
    is_occluded: bool = False  # the mask overlaps another person's
    # Only the pose segmenter measures these.
    appearance: NDArray[np.floating] | None = None  # CIELAB color of the torso and of the thighs
    heading: complex = 0  # unit vector of the facing direction: 1 is right, 1j is towards the camera


def encode_scores(scores: Pixels) -> bytes:
    return cv2.imencode(".png", scores)[1].tobytes()


class Defect(NamedTuple):
    """The ``code`` and ``reason`` of a row in the report."""

    code: str
    reason: str


class Tracklet(NamedTuple):
    """One pass of one person, with the defect for which its segmenter rejects it, if any."""

    detections: list[Detection]
    defect: Defect | None = None
    track_id: int = 0  # tracklets with one ID are of one person
