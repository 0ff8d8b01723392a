"""Nearest-neighbor search."""

import numpy as np
import torch
import xarray as xr

from workbench.core.device import Device
from workbench.core.labels import get_column
from workbench.core.provenance import ResultType
from workbench.core.validation import validate_integer
from workbench.retrieval.distances import DistanceIndex, resolve_distance
from workbench.retrieval.embeddings import describe_pair, validate_pair


def search(
    probes: xr.DataArray,
    gallery: xr.DataArray,
    *,
    top: int = 1,
    distance_metric: str = "euclidean",
    device: Device = None,
) -> xr.Dataset:
    """Find each probe's nearest gallery entries.

    No protocol applies, so a probe that is in the gallery finds itself. ``wb.evaluate_probes`` excludes such matches.

    Parameters
    ----------
    probes, gallery
        Embeddings from one model.
    top
        The number of entries to return for each probe.
    distance_metric
        ``"euclidean"`` or ``"cosine"``, computed for each part and averaged over the parts.
    device
        The device that computes the distances. The default is the fastest available.

    Returns
    -------
    A Dataset over (sequence, rank) with ``entry``, the index in ``gallery``; ``nearest``, that entry's subject; and
    ``distance``.

    Examples
    --------
    >>> gallery = wb.embeddings([[0, 0], [3, 4]], subject=["ann", "bob"])
    >>> neighbors = wb.search(wb.embeddings([[3, 3]], subject=""), gallery)
    >>> neighbors["nearest"].item(), neighbors["distance"].item()
    ('bob', 1.0)
    """
    distance = resolve_distance(distance_metric)
    probes, gallery = validate_pair(probes, gallery)
    top = min(validate_integer("top", top, 1), len(gallery))
    blocks = DistanceIndex(gallery.values, distance, device).iter_blocks(probes.values)
    neighbors = [block.topk(top, largest=False) for _, block in blocks]
    distances, entries = (torch.cat(column).numpy() for column in zip(*neighbors, strict=True))
    columns = {"entry": entries, "nearest": get_column(gallery, "subject")[entries], "distance": distances}
    variables = {name: (("sequence", "rank"), values) for name, values in columns.items()}
    result = xr.Dataset(variables, probes["sequence"].coords).assign_coords(rank=np.arange(1, top + 1))
    return describe_pair(probes, gallery).replace(distance_metric=distance.name).attach(result, ResultType.NEIGHBORS)
