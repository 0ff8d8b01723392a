"""Decode a video into upright frames with square pixels, indexed on a 25 Hz time base."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from workbench.data.alignment import Pixels
from workbench.data.limits import validate_frame_count, validate_frame_size

FRAME_RATE = 25
MAX_SOURCE_RATE = 1000
MAX_BLACK_LEVEL = 12
MAX_CONSECUTIVE_FAILURES = 500
THUMBNAIL_SIDE = 213


def downscale_image(image: Pixels, max_side: int) -> Pixels:
    # Area interpolation is fast only for integer factors, so large images are halved first.
    while max(image.shape[:2]) >= 2 * max_side:
        image = np.asarray(cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA))
    factor = max_side / max(image.shape[:2])
    return image if factor >= 1 else np.asarray(cv2.resize(image, None, fx=factor, fy=factor))


def encode_jpeg(image: Pixels) -> bytes:
    return cv2.imencode(".jpg", image, (cv2.IMWRITE_JPEG_QUALITY, 85))[1].tobytes()


@dataclass
class Frame:
    """A BGR image at time ``index / FRAME_RATE``. A source slower than ``FRAME_RATE`` skips indices."""

    index: int
    image: Pixels

    @cached_property
    def thumbnail(self) -> bytes:
        return encode_jpeg(downscale_image(self.image, THUMBNAIL_SIDE))


def _find_content_region(image: Pixels) -> tuple[slice, slice] | None:
    """Return the region inside letterbox bars, whose border truncates a body as the frame's does. None if black."""
    is_lit = image.max(2) > MAX_BLACK_LEVEL
    if not is_lit.any():
        return None
    left, top, width, height = cv2.boundingRect(is_lit.view(np.uint8))
    region = slice(top, top + height), slice(left, left + width)
    is_centered = abs(2 * left + width - is_lit.shape[1]) + abs(2 * top + height - is_lit.shape[0]) <= 4
    has_bars = is_centered and (height == is_lit.shape[0] or width == is_lit.shape[1]) and is_lit[region].mean() > 0.8
    # A mask as tall as the frame is not a picture between bars.
    is_picture = has_bars and is_lit[region][[0, -1]].mean() > 0.6
    return region if is_picture else (slice(None), slice(None))


def _get_pixel_aspect_ratio(capture: cv2.VideoCapture) -> float:
    """Return the width of a pixel over its height, after rotation."""
    numerator, denominator = capture.get(cv2.CAP_PROP_SAR_NUM), capture.get(cv2.CAP_PROP_SAR_DEN)
    if denominator <= 0 or not 0.25 <= numerator / denominator <= 4:
        return 1
    return denominator / numerator if capture.get(cv2.CAP_PROP_ORIENTATION_META) % 180 else numerator / denominator


def _is_complete_mp4(file: Path, declared_count: int) -> bool:
    """Return whether ``file`` is an MP4 or MOV file with all its packets. Trimming hides some from the decoder."""
    with file.open("rb") as stream:
        if stream.read(8)[4:] != b"ftyp":
            return False
    capture = cv2.VideoCapture(str(file), cv2.CAP_FFMPEG, (cv2.CAP_PROP_FORMAT, -1))  # packets are not decoded
    packet_count = sum(iter(capture.grab, False))
    capture.release()
    return packet_count >= declared_count


class VideoReader:
    """An iterable of a video's frames, at most ``FRAME_RATE`` a second and ``max_side`` pixels a side.

    After a complete iteration, ``decoded_count`` is the number of source frames that were decoded, and
    ``missing_count`` the number lost to truncation or corruption.
    """

    def __init__(self, file: Path, name: str, max_side: int) -> None:
        self._file, self._name, self._max_side = file, name, max_side
        self.decoded_count = self.missing_count = 0

    def __iter__(self) -> Iterator[Frame]:
        capture = cv2.VideoCapture(str(self._file), cv2.CAP_FFMPEG)
        try:
            capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
            height, width = capture.get(cv2.CAP_PROP_FRAME_HEIGHT), capture.get(cv2.CAP_PROP_FRAME_WIDTH)
            validate_frame_size(self._name, int(height), int(width))
            aspect_ratio = _get_pixel_aspect_ratio(capture)
            region, next_index = None, 0
            for seconds in self._grab_frames(capture):
                # The offset keeps timestamps that were rounded to milliseconds on their own index.
                if (index := int(seconds * FRAME_RATE + 0.3)) < next_index:
                    continue
                is_decoded, source_image = capture.retrieve()
                if not is_decoded:
                    continue
                next_index = index + 1
                image = downscale_image(np.asarray(source_image), self._max_side)
                if aspect_ratio != 1:
                    image = np.asarray(cv2.resize(image, None, fx=min(aspect_ratio, 1), fy=min(1 / aspect_ratio, 1)))
                if region := region or _find_content_region(image):
                    yield Frame(index, np.ascontiguousarray(image[region]))
        finally:
            capture.release()

    def _grab_frames(self, capture: cv2.VideoCapture) -> Iterator[float]:
        """Advance ``capture`` frame by frame, past corrupt packets, and yield each frame's time in seconds."""
        rate, declared_count = capture.get(cv2.CAP_PROP_FPS), int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
        period = 1 / rate if 0 < rate <= MAX_SOURCE_RATE else 1 / FRAME_RATE
        sampled_fraction = min(period * FRAME_RATE, 1)
        validate_frame_count(self._name, int(declared_count * sampled_fraction))
        self.decoded_count = failure_count = corrupt_count = 0
        seconds, previous_timestamp, max_step = 0.0, 0.0, period
        while failure_count < MAX_CONSECUTIVE_FAILURES:
            if not capture.grab():  # a corrupt packet and the end of the file look the same
                failure_count += 1
                continue
            timestamp = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            if self.decoded_count:
                # Raw streams have no timestamps, and those of concatenated files restart.
                step = timestamp - previous_timestamp if timestamp > previous_timestamp else period
                seconds, max_step = seconds + step, max(max_step, step)
            corrupt_count += failure_count
            self.decoded_count, failure_count, previous_timestamp = self.decoded_count + 1, 0, timestamp
            validate_frame_count(self._name, int(self.decoded_count * sampled_fraction))
            yield seconds
        # Some containers estimate the frame count from the duration, which overstates it at a variable frame rate.
        # A shortfall therefore counts only together with an early end or a gap in the timestamps.
        shortfall, tolerance = declared_count - self.decoded_count, 3 + 0.02 * declared_count
        has_gap = max_step > max(0.25, 4 * period)
        ends_early = declared_count - seconds / period > tolerance + 1
        if shortfall > tolerance and (has_gap or (ends_early and not _is_complete_mp4(self._file, declared_count))):
            corrupt_count = max(corrupt_count, shortfall)
        self.missing_count = corrupt_count
