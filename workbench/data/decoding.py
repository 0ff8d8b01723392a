"""Decode images and OpenGait's pickles, and convert them to masks. No code that a pickle names is run."""

import io
import math
import pickle
from collections.abc import Mapping
from typing import Any, Literal

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from workbench.core.errors import WorkbenchError, format_items
from workbench.data.alignment import ALIGNED_SHAPES, Pixels
from workbench.data.limits import MAX_FRAME_SIDE, validate_frame_size

Frames = NDArray[Any] | list[NDArray[Any]]
IMAGE_FORMATS = ("PNG", "JPEG", "BMP", "PPM", "TIFF", "WEBP")


class DecodingError(Exception):
    """A file or frame is not a silhouette. It is dropped, and reported with this code and reason."""

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(code, reason)
        self.code, self.reason = code, reason


def decode_image(name: str, content: bytes) -> NDArray[Any]:
    """Decode with Pillow, which inflates a PNG twice as fast as OpenCV does."""
    try:
        image = Image.open(io.BytesIO(content), formats=IMAGE_FORMATS)
        validate_frame_size(name, image.height, image.width)
        return np.asarray(image.convert("RGBA") if image.mode in ("P", "PA", "CMYK") else image)
    except Image.DecompressionBombError as error:
        raise WorkbenchError(
            f"{name} is too large; the limit is {MAX_FRAME_SIDE} a side. Scale it down first."
        ) from error
    except (OSError, SyntaxError, ValueError) as error:
        raise DecodingError("invalid_image", "empty, truncated or not an image") from error


def convert_to_grayscale(image: NDArray[Any]) -> NDArray[Any]:
    """Return the alpha channel if it varies, else the channel maximum, so that a red or blue mask counts as white."""
    if image.ndim == 2:
        return image
    if image.shape[2] in (2, 4) and image[..., -1].min() != image[..., -1].max():
        return image[..., -1]
    return image[..., 0] if image.shape[2] < 3 else np.maximum(np.maximum(image[..., 0], image[..., 1]), image[..., 2])


def convert_to_mask(image: NDArray[Any], *, is_lossy: bool = False) -> tuple[Pixels, bool]:
    """Return the image as a white foreground on black, and whether it was inverted."""
    gray = convert_to_grayscale(image)
    if gray.dtype != np.uint8:
        values = gray.astype(np.float32)
        if not np.isfinite(values).all():
            raise DecodingError("non_finite_values", "holds NaN or infinite values")
        values -= min(float(values.min()), 0)
        gray = np.rint(values * (255 / max(float(values.max()), 1e-6))).astype(np.uint8)
    gray = np.ascontiguousarray(gray)
    minimum, maximum = int(gray.min()), int(gray.max())
    if maximum - minimum < (32 if is_lossy else 1):
        return np.zeros_like(gray), False
    if minimum > 0 or maximum < 255:
        gray = cv2.convertScaleAbs(gray, alpha=255 / (maximum - minimum), beta=-255 * minimum / (maximum - minimum))
    if not is_lossy and cv2.countNonZero(gray) <= gray.size / 2:
        return np.asarray(gray), False
    if cv2.countNonZero(cv2.inRange(gray, np.array(48), np.array(207))) > gray.size / 4:
        raise DecodingError("photograph", "looks like a photograph, not a silhouette; segment it first")
    border = np.concatenate([gray[0], gray[-1], gray[:, 0], gray[:, -1]])
    is_inverted = bool(np.mean(border > 127) > 0.6)
    gray = 255 - gray if is_inverted else gray
    # Alignment would treat compression noise or a faint background as foreground.
    if is_lossy or cv2.countNonZero(gray) > 0.8 * gray.size:
        gray = cv2.threshold(gray, 127, 255, cv2.THRESH_BINARY)[1]
    return np.asarray(gray), is_inverted


class _ForbiddenObjectError(Exception):
    """The pickle holds the object that the message describes."""


class _DtypeProxy:
    """Replaces numpy.dtype, whose own unpickling accepts flags that can turn bytes into pointers."""

    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(str(code))
        if self.dtype.kind not in "buif":
            raise _ForbiddenObjectError(f"an array of {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _ArrayProxy:
    """Replaces numpy.ndarray, so that a pickle cannot call its ``__setstate__``."""

    def __init__(self, *_: object) -> None:
        self.values: NDArray[Any] = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, content = state[-4:]
        self.values = _read_buffer(content, dtype, shape, "F" if is_fortran else "C").values


def _read_buffer(
    content: bytes | str,
    dtype: _DtypeProxy,
    shape: tuple[int, ...],
    order: Literal["C", "F", "K"],
    axis_order: tuple[int, ...] | None = None,
) -> _ArrayProxy:
    """Replaces NumPy's ``_frombuffer``. Protocol 5 stores a transposed array with order "K" and an ``axis_order``."""
    buffer = content.encode("latin1") if isinstance(content, str) else content
    flat = np.frombuffer(buffer, dtype.dtype, math.prod(shape))
    array = _ArrayProxy()
    array.values = flat.reshape(shape).transpose(axis_order) if order == "K" else flat.reshape(shape, order=order)
    return array


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        proxies = {"_reconstruct": _ArrayProxy, "ndarray": _ArrayProxy, "dtype": _DtypeProxy}
        if module.split(".")[0] == "numpy" and name in (*proxies, "_frombuffer"):
            return proxies.get(name, _read_buffer)
        if (module, name) == ("_codecs", "encode"):  # protocol 2 stores bytes as encoded text
            return lambda text, _: text.encode("latin1")
        raise _ForbiddenObjectError(f"{module}.{name}")


def decode_pickle(name: str, content: bytes) -> Frames:
    """Return the non-empty array, or list of arrays, in a pickle."""
    try:
        loaded = _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
        frames: Frames
        if isinstance(loaded, _ArrayProxy):
            frames = loaded.values
            if frames.shape[1:2] == (1,):  # some exports keep a channel axis
                frames = frames[:, 0]
        elif isinstance(loaded, list) and all(isinstance(item, _ArrayProxy) for item in loaded):
            frames = [item.values for item in loaded]
        else:
            raise _ForbiddenObjectError(f"a {type(loaded).__name__}")
        if len(frames) == 0:
            raise ValueError("no frames")
    except _ForbiddenObjectError as description:
        raise WorkbenchError(
            f"{name} holds {description}, not plain arrays, so it was refused and nothing in it was run. "
            "Remove it, or save its frames as one NumPy array."
        ) from None
    except Exception as error:  # pickle documents no closed set of exceptions for invalid input
        raise DecodingError("invalid_pickle", "empty, truncated or not a pickle") from error
    return frames


def filter_silhouette_names(names: list[str]) -> list[str]:
    """Return the pickle names that CCPG and SUSTech1K use for silhouettes, or all ``names`` if there are none."""
    for keywords in (("sil", "aligned"), ("sil",)):
        if matches := [name for name in names if all(keyword in name.lower() for keyword in keywords)]:
            return matches
    return names


def select_silhouette_pickle(directory: str, arrays: Mapping[str, Frames]) -> str:
    """Return the name of the one pickle in ``arrays`` that holds masks."""
    mask_names = [name for name, frames in arrays.items() if frames[0].ndim == 2 and min(frames[0].shape) >= 16]
    candidates = [name for name in mask_names if arrays[name][0].shape in ALIGNED_SHAPES] or mask_names
    if len(candidates) == 1:
        return candidates[0]
    shapes = format_items(f"{name} {(len(frames), *frames[0].shape)}" for name, frames in arrays.items())
    raise WorkbenchError(
        f"Cannot tell which pickle in {directory} holds silhouettes of shape (frames, height, width). Found: {shapes}. "
        "Select it with a pattern such as '{subject}/{condition}/{view}/*sils.pkl'."
    )
