"""Google's BlazePose detector and landmark model, run by LiteRT."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from workbench.core.errors import WorkbenchError
from workbench.data.alignment import Pixels
from workbench.data.video.weights import DETECTOR_FILE, FALLBACK_ADVICE, LANDMARK_FILE, fetch_pose_weights

Floats = NDArray[np.floating]

DETECTOR_SIDE, LANDMARK_SIDE = 224, 256
MIN_DETECTOR_LOGIT = -1.0  # permissive, because the landmark model verifies each proposal
MIN_PRESENCE = 0.5
ROI_SCALE = 2.5  # side of a region of interest over the distance from HIP_CENTER to HEAD_TOP
# Landmark indices. Pairs are (left, right).
HEAD, SHOULDERS, HIPS, KNEES, ANKLES = [0, 7, 8], [11, 12], [23, 24], [25, 26], [27, 28]
HIP_CENTER, HEAD_TOP = 33, 34
ANCHORS = np.concatenate(
    [
        np.repeat((np.mgrid[:size, :size][::-1].reshape(2, -1).T + 0.5) * DETECTOR_SIDE / size, repeat_count, axis=0)
        for size, repeat_count in ((28, 2), (14, 2), (7, 6))
    ]
)


class Roi(NamedTuple):
    """A square region of interest, by its center and side in frame pixels. It may extend outside the frame."""

    x: float
    y: float
    side: float

    @property
    def origin(self) -> Floats:
        return np.array([self.x, self.y]) - self.side / 2


@dataclass
class Pose:
    """The landmark model's output for the person in ``roi``."""

    roi: Roi
    crop: Pixels  # the model's BGR input
    logits: Floats  # of the mask, over ``crop``
    landmarks: Floats  # (39, 2), in frame pixels
    visibility: Floats  # (39,) logits
    world_landmarks: Floats  # (39, 3), in meters from the hips


def _crop_roi(image: Pixels, roi: Roi, output_side: int) -> Pixels:
    scale = output_side / roi.side
    matrix = np.column_stack([scale * np.eye(2), (0.5 - roi.origin) * scale - 0.5])
    return np.asarray(cv2.warpAffine(image, matrix, (output_side, output_side)))


class _Network:
    def __init__(self, path: Path) -> None:
        try:
            from ai_edge_litert.interpreter import Interpreter
        except (ImportError, OSError) as error:
            raise WorkbenchError(
                f'segmenter="pose" needs the ai-edge-litert runtime, which failed to import: {error}. '
                f"Install it with `pip install ai-edge-litert`. {FALLBACK_ADVICE}"
            ) from error
        # One thread, because the loader runs one video on each core.
        self._interpreter = Interpreter(model_content=path.read_bytes(), num_threads=1)
        self._interpreter.allocate_tensors()
        self._input_index = self._interpreter.get_input_details()[0]["index"]
        self._output_indices = [details["index"] for details in self._interpreter.get_output_details()]

    def __call__(self, crop: Pixels, *, low: float) -> list[Floats]:
        """Run the network on a BGR crop, converted to RGB in the range from ``low`` to 1."""
        tensor = cv2.cvtColor(crop, cv2.COLOR_BGR2RGB) * np.float32((1 - low) / 255) + np.float32(low)
        self._interpreter.set_tensor(self._input_index, tensor[None])
        self._interpreter.invoke()
        return [self._interpreter.get_tensor(index)[0] for index in self._output_indices]


class PoseModel:
    """Both networks. An instance is not thread-safe."""

    def __init__(self) -> None:
        self.weights_directory = fetch_pose_weights()
        self._detector = _Network(self.weights_directory / DETECTOR_FILE)
        self._landmarker = _Network(self.weights_directory / LANDMARK_FILE)

    def detect_people(self, image: Pixels, window: Roi) -> list[Roi]:
        """Return a region of interest for each person in ``window``, in order of decreasing confidence."""
        crop = cv2.resize(_crop_roi(image, window, 2 * DETECTOR_SIDE), None, fx=0.5, fy=0.5)  # antialiased
        offsets, logits = self._detector(np.asarray(crop), low=-1)
        indices = np.flatnonzero(logits > MIN_DETECTOR_LOGIT)
        indices = indices[np.argsort(-logits[indices, 0])]
        keypoints = (offsets[indices, 4:8].reshape(-1, 2, 2) + ANCHORS[indices, None]) * window.side / DETECTOR_SIDE
        rois: list[Roi] = []
        for hip_center, head_top in keypoints + window.origin:
            x, y = hip_center
            if all(np.hypot(x - roi.x, y - roi.y) > 0.15 * roi.side for roi in rois):  # non-maximum suppression
                rois.append(Roi(x, y, max(ROI_SCALE * float(np.linalg.norm(head_top - hip_center)), 16)))
        return rois

    def estimate_pose(self, image: Pixels, roi: Roi) -> Pose | None:
        """Return the pose of the person centered in ``roi``, or None if there is nobody."""
        crop = _crop_roi(image, roi, LANDMARK_SIDE)
        landmarks, presence, logits, _, world_landmarks = self._landmarker(crop, low=0)
        if presence[0] < MIN_PRESENCE:
            return None
        landmarks = landmarks.reshape(-1, 5)
        points = landmarks[:, :2] * roi.side / LANDMARK_SIDE + roi.origin
        return Pose(roi, crop, logits[..., 0], points, landmarks[:, 3], world_landmarks.reshape(-1, 3))
