"""GaitGL (Lin et al., ICCV 2021): 3D convolutions over the whole body and over its strips."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from workbench.models.layers import (
    Conv,
    PartLinear,
    apply_by_strips,
    compute_running_max,
    crop_sides,
    iter_overlapping_chunks,
    make_plain_conv,
)
from workbench.models.network import Network, run_block

ROWS = 64
STRIDE = 3  # frames that are merged into one step
CHUNK_STEPS = 64


class GlobalLocal(nn.Module):
    def __init__(self, in_channels: int, width: int, strips: int, stacked: bool) -> None:
        super().__init__()
        self.whole, self.local = (
            make_plain_conv(in_channels, width, 3, 3, 3),
            make_plain_conv(in_channels, width, 3, 3, 3),
        )
        self.strips, self.stacked = strips, stacked

    def forward(self, feature_map: Tensor) -> Tensor:
        whole, local = self.whole(feature_map), apply_by_strips(self.local, feature_map, self.strips)
        return torch.cat([whole, local], dim=3) if self.stacked else whole + local


class GaitGL(Network):
    """``repeats=2`` doubles the stem and every block, as for the large data sets."""

    def __init__(
        self, *, widths: Sequence[int] = (32, 64, 128, 128), repeats: int = 1, strips: int = 8, channels: int = 128
    ) -> None:
        super().__init__()
        first = widths[0]
        self.stem = nn.Sequential(*(make_plain_conv(first if layer else 1, first, 3, 3, 3) for layer in range(repeats)))
        self.merge = Conv(first, first, (STRIDE, 1, 1), (STRIDE, 1, 1), padding=0, norm=False, activation="leaky_relu")
        sizes = list(pairwise([first] + [width for width in widths[1:] for _ in range(repeats)]))
        self.blocks = nn.ModuleList(GlobalLocal(*pair, strips, n == len(sizes)) for n, pair in enumerate(sizes, 1))
        self.repeats = repeats
        self.power = nn.Parameter(torch.tensor([6.5]))
        self.project = PartLinear(ROWS, widths[-1], channels)
        self.norm = nn.BatchNorm1d(channels)

    def _compute_feature_map(self, clips: Tensor) -> Tensor:
        feature_map = self.merge(self.stem(clips.unsqueeze(-1).movedim(-1, 1)))
        for index, block in enumerate(self.blocks, start=1):
            feature_map = run_block(block, feature_map, self.grad_checkpointing)
            if index == self.repeats:  # a 2 x 2 max-pool that keeps the channels last
                cells = feature_map.movedim(1, -1).unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
                feature_map = torch.maximum(*torch.maximum(*cells.unbind(3)).unbind(4)).movedim(-1, 1)
        return feature_map

    def forward_features(self, clips: Tensor) -> Tensor:
        clips = crop_sides(clips)
        if clips.shape[1] < STRIDE:
            clips = clips.repeat(1, STRIDE, 1, 1)[:, : STRIDE + clips.shape[1] - 1]
        steps, max_pooled = clips.shape[1] // STRIDE, None
        for chunk, valid in iter_overlapping_chunks(steps, CHUNK_STEPS, len(self.blocks) + 1):
            # Up to two more frames complete no step, but the stem sees them.
            feature_map = self._compute_feature_map(clips[:, STRIDE * chunk.start : STRIDE * chunk.stop + STRIDE - 1])[
                :, :, valid
            ]
            max_pooled = compute_running_max(feature_map.transpose(1, 2).flatten(0, 1), len(clips), max_pooled)
        assert max_pooled is not None
        return max_pooled.float().clamp(min=1e-6).pow(self.power).mean(-1).pow(1 / self.power).transpose(1, 2)

    def forward_head(self, features: Tensor) -> Tensor:
        return self.norm(self.project(features).transpose(1, 2)).transpose(1, 2)
