"""Distances between embeddings, computed for each part and averaged over the parts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workbench.core.device import Device, linear, resolve_device
from workbench.core.validation import validate_choice

MAX_BLOCK_ELEMENTS = 1 << 22  # distances held at once, whatever the number of probes
TILE_SIZE = 1024
CENTER_SAMPLE_COUNT = 9
# |q|² + |g|² - 2 q·g has a float32 error of about 1e-7 |q|², so it loses precision where |q - g| is far below |q|.
MIN_RELATIVE_DISTANCE = 0.02


def convert_to_tensor(values: NDArray[Any] | Tensor) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(np.require(values, np.float32, ["C", "W"]))


@dataclass(frozen=True)
class Distance:
    """Euclidean distance, or cosine distance, which is half the squared Euclidean distance between unit vectors."""

    name: str
    is_angular: bool = False

    def transform(self, embeddings: Tensor) -> Tensor:
        """Map (..., channel) embeddings to the space in which differences are taken."""
        if not self.is_angular:
            return embeddings
        norms = torch.linalg.vector_norm(embeddings, dim=-1, keepdim=True)
        # An extra channel makes a zero vector orthogonal to all others. At the origin it would be near all of them.
        return torch.cat([embeddings / norms.masked_fill(norms == 0, 1), norms == 0], dim=-1)

    def compute_paired(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the distances between corresponding (..., part, channel) embeddings. It is differentiable."""
        norms = torch.linalg.vector_norm(self.transform(first) - self.transform(second), dim=-1)
        return (norms.square() / 2 if self.is_angular else norms).mean(-1)


EUCLIDEAN, COSINE = Distance("euclidean"), Distance("cosine", is_angular=True)
DISTANCES = {distance.name: distance for distance in (EUCLIDEAN, COSINE)}


def resolve_distance(name: str) -> Distance:
    validate_choice("distance_metric", name, DISTANCES)
    return DISTANCES[name]


class DistanceIndex:
    """A gallery (entry, part, channel), laid out so that one matrix product gives a part's squared distances."""

    @torch.no_grad()
    def __init__(self, gallery: NDArray[Any] | Tensor, distance: Distance = EUCLIDEAN, device: Device = "cpu") -> None:
        self.distance, self.size = distance, len(gallery)
        self._entries = convert_to_tensor(gallery)
        self._device = resolve_device(device)
        sample = self._entries[:: math.ceil(self.size / CENTER_SAMPLE_COUNT)].to(self._device)
        # Centering keeps the norms small. Unlike the mean, the median is not moved by an outlier.
        self._center = distance.transform(sample).median(0).values
        self._tiles = [self._augment(tile, is_gallery=True) for tile in self._entries.split(TILE_SIZE)]

    def _augment(self, rows: Tensor, *, is_gallery: bool) -> Tensor:
        """Lay out probes as (q, |q|², 1) and entries as (-2g, 1, |g|²), so that their product is |q - g|²."""
        rows = self.distance.transform(rows.to(self._device))
        augmented = rows.new_ones(rows.shape[1], len(rows), rows.shape[2] + 2)
        centered = augmented[..., :-2]
        torch.sub(rows.transpose(0, 1), self._center[:, None], out=centered)
        # A sum of squares, unlike a squared norm, is exact for integer features, so their ties are exact too.
        augmented[..., -1 if is_gallery else -2] = torch.stack([part.square().sum(-1) for part in centered])
        if is_gallery:
            centered.mul_(-2)
        return augmented

    def _convert_squares(self, squares: Tensor) -> Tensor:
        """Convert squared Euclidean distances to this distance, in place."""
        return squares.clamp_(min=0).mul_(0.5) if self.distance.is_angular else squares.clamp_(min=0).sqrt_()

    @torch.no_grad()
    def compute_distances(self, probes: NDArray[Any] | Tensor) -> Tensor:
        """Return the (probe, entry) distances on the CPU."""
        probes = convert_to_tensor(probes)
        queries = self._augment(probes, is_gallery=False)
        columns = []
        for tile in self._tiles:
            total = queries.new_zeros(queries.shape[1], tile.shape[1])
            for part_queries, part_entries in zip(queries, tile, strict=True):
                total += self._convert_squares(linear(part_queries, part_entries))
            columns.append(total)
        distances = (torch.cat(columns, dim=1) if len(columns) > 1 else columns[0]).div_(len(queries)).cpu()
        thresholds = self._convert_squares(queries[..., -2] * MIN_RELATIVE_DISTANCE**2).mean(0).cpu()
        self._recompute_imprecise(distances, probes, thresholds)
        return distances

    def _recompute_imprecise(self, distances: Tensor, probes: Tensor, thresholds: Tensor) -> None:
        """Recompute from differences each distance below its probe's threshold, which has lost precision."""
        rows = (distances.amin(1) < thresholds).nonzero()[:, 0]
        if not len(rows):
            return
        pairs = (distances[rows] < thresholds[rows, None]).nonzero()
        for chunk in pairs.split(max(MAX_BLOCK_ELEMENTS // probes[0].numel(), 1)):
            probe_indices, entry_indices = rows[chunk[:, 0]], chunk[:, 1]
            exact = self.distance.compute_paired(probes[probe_indices].cpu(), self._entries[entry_indices].cpu())
            distances[probe_indices, entry_indices] = exact

    def iter_blocks(self, probes: NDArray[Any] | Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yield slices of the probes, each with its distances to every entry."""
        step = int(np.clip(MAX_BLOCK_ELEMENTS // self.size, 64, TILE_SIZE))
        for start in range(0, len(probes), step):
            yield slice(start, start + step), self.compute_distances(probes[start : start + step])
