"""GaitPart (Fan et al., CVPR 2020): each strip of the body has its own short-range motion detector."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.models.layers import LEAK, PartLinear, apply_by_strips, iter_frame_chunks, make_plain_conv, pool_strips
from workbench.models.network import Network

PARTS = 16


class MicroMotion(nn.Module):
    """Mean plus max over a few frames, gated. Grouped convolutions give each part its own gate."""

    def __init__(self, channels: int, span: int, second_kernel: int) -> None:
        super().__init__()
        wide, narrow = PARTS * channels, PARTS * (channels // 4)
        self.span = span
        self.squeeze = nn.Conv1d(wide, narrow, 3, padding=1, groups=PARTS, bias=False)
        self.excite = nn.Conv1d(narrow, wide, second_kernel, padding=second_kernel // 2, groups=PARTS, bias=False)

    def forward(self, series: Tensor) -> Tensor:
        pooled = F.avg_pool1d(F.pad(series, (self.span // 2,) * 2), self.span, 1)
        pooled = pooled + F.max_pool1d(series, self.span, 1, self.span // 2)
        return pooled * self.excite(F.leaky_relu(self.squeeze(series), LEAK)).sigmoid()


class GaitPart(Network):
    def __init__(
        self, *, widths: Sequence[int] = (32, 64, 128), strips: Sequence[int] = (1, 4, 8), channels: int = 128
    ) -> None:
        super().__init__()
        sizes = [1] + [width for width in widths for _ in range(2)]
        self.convs = nn.ModuleList(
            make_plain_conv(sizes[layer], sizes[layer + 1], *[3 if layer else 5] * 2) for layer in range(len(sizes) - 1)
        )
        self.strips = strips
        self.motion = nn.ModuleList([MicroMotion(widths[-1], 3, 1), MicroMotion(widths[-1], 5, 3)])
        self.project = PartLinear(PARTS, widths[-1], channels)

    def _compute_parts(self, feature_map: Tensor) -> Tensor:
        for layer, conv in enumerate(self.convs):
            feature_map = apply_by_strips(conv, feature_map, self.strips[layer // 2])
            feature_map = F.max_pool2d(feature_map, 2) if layer in (1, 3) else feature_map
        return pool_strips(feature_map, PARTS).flatten(1)

    def forward_features(self, clips: Tensor) -> Tensor:
        chunks = [
            self._compute_parts(feature_map).unflatten(0, (len(clips), -1))
            for feature_map in iter_frame_chunks(clips, self.training)
        ]
        series = torch.cat(chunks, dim=1).transpose(1, 2)
        with torch.autocast(clips.device.type, enabled=False):
            moving = self.motion[0](series) + self.motion[1](series)
        return moving.amax(-1).unflatten(1, (PARTS, -1))

    def forward_head(self, features: Tensor) -> Tensor:
        return self.project(features)
