"""Every frame's backbone features, in memory while they are small and on disk once they are not."""

import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from workbench.core.errors import WorkbenchError
from workbench.core.files import get_cache_directory, translate_write_errors
from workbench.data.walks import Walks
from workbench.models.model import Model
from workbench.models.network import prepare_clips
from workbench.retrieval.inference import run_batches

IN_MEMORY_BYTES = 512 << 20
COPY_BYTES = 64 << 20
Features = NDArray[np.float32]  # (frame, part, channel): the walks, one after another


class FeatureWriter:
    """A nameless file, which the system removes when the trace is gone, however the process ends."""

    def __init__(self, shape: Sequence[int]) -> None:
        self._shape, self._frame_bytes = tuple(shape), 4 * shape[1] * shape[2]
        is_small = shape[0] * self._frame_bytes <= IN_MEMORY_BYTES
        self._directory = get_cache_directory("scratch")
        self._memory = np.empty(shape, np.float32) if is_small else None
        self._file = None if is_small else tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115

    def write(self, start: int, features: Features) -> None:
        if self._memory is not None:
            self._memory[start : start + len(features)] = features
        elif self._file is not None:
            # Plain writes, because a full disk under a memory map kills the process.
            with translate_write_errors(self._directory):
                self._file.seek(start * self._frame_bytes)
                self._file.write(np.ascontiguousarray(features).data)
                self._file.flush()

    def finish(self) -> Features:
        if self._memory is not None:
            return self._memory
        assert self._file is not None
        with self._file:
            return np.memmap(self._file, np.float32, "r", shape=self._shape)


def compute_features(
    model: Model, walks: Walks, frame_counts: NDArray[np.int64], device: torch.device, precision: str
) -> Features:
    """Return the backbone's features for the first ``frame_counts`` frames of each walk."""
    network: Any = model.make_inference_network(device, precision)
    starts, writer = np.append(0, frame_counts.cumsum()), None

    def forward_features(clips: Tensor) -> Tensor:
        return network.forward_features(prepare_clips(network, clips))

    for indices, batch in run_batches(forward_features, walks, frame_counts, device, precision):
        writer = writer or FeatureWriter((int(starts[-1]), *batch.shape[2:]))
        if batch.shape[1] != frame_counts[indices[0]]:
            raise WorkbenchError(f"{model.name!r} cannot be traced: forward_features must keep the number of frames.")
        for index, features in zip(indices, batch, strict=True):
            writer.write(int(starts[index]), features)
    assert writer is not None
    return writer.finish()


def copy_features(
    source: Features | xr.DataArray, starts: NDArray[np.int64], frame_counts: NDArray[np.int64]
) -> Features:
    """Concatenate runs of frames from memory or from a file, a chunk at a time."""
    writer, offset = FeatureWriter((int(frame_counts.sum()), *source.shape[1:])), 0
    step = max(COPY_BYTES // source[0].nbytes, 1)
    for start, stop in zip(starts.tolist(), (starts + frame_counts).tolist(), strict=True):
        for first in range(start, stop, step):
            writer.write(offset, chunk := np.asarray(source[first : min(first + step, stop)]))
            offset += len(chunk)
    return writer.finish()
