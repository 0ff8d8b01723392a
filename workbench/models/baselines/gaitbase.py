"""GaitBase (Fan et al., CVPR 2023): a nine-layer ResNet on each frame, and a max over time."""

from collections.abc import Sequence

from torch import Tensor, nn

from workbench.models.layers import Conv, PartLinear, compute_running_max, iter_frame_chunks, pool_strips
from workbench.models.network import Network, run_block

PARTS = 16
STRIDES = (1, 2, 2, 1)


class BasicBlock(nn.Module):
    def __init__(self, in_channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.first, self.second = Conv(in_channels, width, (3, 3), stride), Conv(width, width, (3, 3))
        needs_projection = in_channels != width or stride != 1
        self.shortcut = (
            Conv(in_channels, width, (1, 1), stride, activation="none") if needs_projection else nn.Identity()
        )

    def forward(self, feature_map: Tensor) -> Tensor:
        return self.second(self.first(feature_map), self.shortcut(feature_map))


class GaitBase(Network):
    def __init__(self, *, widths: Sequence[int] = (64, 128, 256, 512), channels: int = 256) -> None:
        super().__init__()
        self.stem = Conv(1, widths[0], (3, 3))
        self.blocks = nn.Sequential(*map(BasicBlock, [widths[0], *widths], widths, STRIDES))
        self.project = PartLinear(PARTS, widths[-1], channels)

    def forward_features(self, clips: Tensor) -> Tensor:
        max_pooled = None
        for frames in iter_frame_chunks(clips, self.training):
            feature_map = self.stem(frames)
            for block in self.blocks:
                feature_map = run_block(block, feature_map, self.grad_checkpointing)
            max_pooled = compute_running_max(feature_map, len(clips), max_pooled)
        assert max_pooled is not None
        return pool_strips(max_pooled, PARTS)

    def forward_head(self, features: Tensor) -> Tensor:
        return self.project(features)
