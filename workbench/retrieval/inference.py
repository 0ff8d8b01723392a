"""Run a model over walks."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from workbench.core.device import (
    Device,
    autocast,
    configure_backend,
    resolve_device,
    resolve_precision,
    translate_memory_errors,
)
from workbench.core.distributed import get_rank_and_world_size
from workbench.core.errors import WorkbenchError
from workbench.core.files import PathLike
from workbench.core.progress import create_progress_bar
from workbench.core.validation import validate_type
from workbench.data.walks import Walks
from workbench.models.model import Model
from workbench.models.network import encode
from workbench.models.serialization import resolve_model
from workbench.retrieval.embeddings import label_embeddings

CPU_BATCH_FRAMES, GPU_BATCH_FRAMES = 128, 1024


def validate_walks(walks: Walks) -> None:
    validate_type("The walks", walks, Walks, "what wb.data.load or wb.data.from_arrays returns")
    if not len(walks):
        raise WorkbenchError("There are no walks here. Check the selection that made them.")


def group_by_length(lengths: NDArray[np.int64], batch_frames: int) -> list[NDArray[np.intp]]:
    """Return batches of sequence indices. Only equal lengths share a batch, because padding would leak."""
    order, batches = np.argsort(lengths, kind="stable"), []
    for group in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1):
        size = max(batch_frames // int(lengths[group[0]]), 1)
        batches += np.split(group, range(size, len(group), size))
    # Largest first, so that every later batch fits in memory that is already allocated.
    return sorted(batches, key=lambda batch: -int(lengths[batch].sum()))


def stack_clips(clips: Sequence[NDArray[np.uint8]], device: torch.device) -> Tensor:
    return torch.from_numpy(np.stack(clips)).to(device)


def run_batches(
    compute: Callable[[Tensor], Tensor],
    walks: Walks,
    lengths: NDArray[np.int64],
    device: torch.device,
    precision: str,
    *,
    shard: bool = False,
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.float32]]]:
    """Yield each batch's sequence indices, and ``compute`` of their first ``lengths`` frames as uint8."""
    rank, world_size = get_rank_and_world_size() if shard else (0, 1)
    batches = group_by_length(lengths, CPU_BATCH_FRAMES if device.type == "cpu" else GPU_BATCH_FRAMES)[rank::world_size]
    frame_count = sum(int(lengths[batch].sum()) for batch in batches)
    with create_progress_bar("Embedding", frame_count, "frames") as bar, configure_backend(device, precision):
        for batch in batches:
            with torch.inference_mode(), autocast(device, precision), translate_memory_errors("Pass device='cpu'."):
                result = compute(stack_clips([walks[index][: lengths[index]] for index in batch], device))
            yield batch, result.cpu().numpy()
            bar.update(int(lengths[batch].sum()))


def embed(model: Model | PathLike, walks: Walks, *, device: Device = None, precision: str = "auto") -> xr.DataArray:
    """Embed each whole walk. An embedding never depends on the other walks.

    Under ``torchrun`` the processes share the work, and all get the whole result.

    Parameters
    ----------
    model
        A model, a run, a model file, ``"starter"`` or ``"gei"``.
    walks
        The walks to embed.
    device
        Such as ``"cpu"`` or ``"cuda:1"``. By default CUDA, then MPS, then the CPU.
    precision
        ``"float32"``, ``"bfloat16"`` or ``"float16"``. By default, reduced precision where the hardware has it.

    Returns
    -------
    A DataArray (sequence, part, channel), with the walks' labels and the provenance as coordinates.

    Examples
    --------
    >>> wb.embed("starter", wb.data.demo()[:2]).dims
    ('sequence', 'part', 'channel')
    """
    model, device = resolve_model(model), resolve_device(device)
    validate_walks(walks)
    precision = resolve_precision(device, precision)
    network = model.make_inference_network(device, precision)

    def compute(clips: Tensor) -> Tensor:
        return encode(network, clips).embedding

    with torch.inference_mode(), autocast(device, precision):
        shape = compute(stack_clips([walks[0][:4]], device)).shape[1:]
    values = np.zeros((len(walks), *shape), np.float32)
    for batch, result in run_batches(compute, walks, walks.index["frames"].values, device, precision, shard=True):
        values[batch] = result
    if get_rank_and_world_size()[1] > 1:  # each process left zeros in the rows of the others
        for rows in torch.from_numpy(values).split(4096):
            total = rows.to(device, copy=True)
            torch.distributed.all_reduce(total)
            rows.copy_(total)
    return label_embeddings(values, walks.index, model, precision)
