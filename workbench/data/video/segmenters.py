"""The ``segmenter`` argument of ``wb.data.load``: its values, its cache key and its weights."""

import hashlib
import uuid
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from workbench.core.errors import WorkbenchError
from workbench.core.pickling import dump_by_value
from workbench.data.alignment import Pixels
from workbench.data.video.weights import fetch_pose_weights

SegmenterFunction = Callable[[Pixels], NDArray[Any]]
Segmenter = str | SegmenterFunction
POSE, BACKGROUND_SUBTRACTION = "pose", "background-subtraction"
# Increment when a video gives different sequences, so that cached videos are prepared again.
EXTRACTION_VERSION = 2


def resolve_segmenter(segmenter: Segmenter | None) -> Segmenter:
    """Validate ``segmenter`` and replace None with the default."""
    if segmenter is None:
        return POSE
    if callable(segmenter) or (isinstance(segmenter, str) and segmenter in (POSE, BACKGROUND_SUBTRACTION)):
        return segmenter
    raise WorkbenchError(
        f"segmenter={segmenter!r} is invalid. Use {POSE!r}, {BACKGROUND_SUBTRACTION!r}, "
        "or a function that maps an RGB frame to a mask."
    )


def compute_segmenter_key(segmenter: Segmenter | None) -> str:
    """Return the part of a video's cache key that covers the segmenter, including a function's code and closure."""
    resolved = resolve_segmenter(segmenter)
    if isinstance(resolved, str):
        return f"{resolved}-{EXTRACTION_VERSION}"
    try:
        content = dump_by_value((resolved, getattr(resolved, "__code__", None), EXTRACTION_VERSION))
    except Exception:  # an unpicklable closure cannot be compared, so it is always a cache miss
        return uuid.uuid4().hex
    return hashlib.sha256(content).hexdigest()


def prefetch_weights(segmenter: Segmenter | None) -> None:
    """Download the segmenter's weights, if any, in the calling process, where the progress bar is visible."""
    if resolve_segmenter(segmenter) == POSE:
        fetch_pose_weights()
