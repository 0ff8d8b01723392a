"""GaitSet (Chao et al., AAAI 2019): a walk as an unordered set of frames."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from workbench.models.layers import PartLinear, compute_running_max, iter_frame_chunks, make_plain_conv, pool_strips
from workbench.models.network import Network, run_block

PYRAMID = (16, 8, 4, 2, 1)


def _make_stage(in_channels: int, width: int, kernel: int, pool: bool) -> nn.Sequential:
    convs = [make_plain_conv(in_channels, width, kernel, kernel), make_plain_conv(width, width, 3, 3)]
    return nn.Sequential(*convs, *[nn.MaxPool2d(2)] * pool)


class GaitSet(Network):
    def __init__(self, *, widths: Sequence[int] = (32, 64, 128), channels: int = 256) -> None:
        super().__init__()
        first, second, third = widths
        later = [(first, second, 3, True), (second, third, 3, False)]
        self.stages = nn.ModuleList(_make_stage(*sizes) for sizes in [(1, first, 5, True), *later])
        self.side = nn.ModuleList(_make_stage(*sizes) for sizes in later)
        self.project = PartLinear(2 * sum(PYRAMID), third, channels)

    def forward_features(self, clips: Tensor) -> Tensor:
        max_pooled: list[Any] = [None] * len(self.stages)
        for feature_map in iter_frame_chunks(clips, self.training):
            for index, stage in enumerate(self.stages):
                feature_map = run_block(stage, feature_map, self.grad_checkpointing)
                max_pooled[index] = compute_running_max(feature_map, len(clips), max_pooled[index])
        side = max_pooled[0]
        for stage, skip in zip(self.side, max_pooled[1:], strict=True):
            side = stage(side) + skip
        return torch.cat(
            [pool_strips(feature_map, n) for feature_map in (max_pooled[-1], side) for n in PYRAMID], dim=1
        )

    def forward_head(self, features: Tensor) -> Tensor:
        return self.project(features)
