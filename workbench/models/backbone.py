"""VPNet's backbone: bottlenecks with a forward, cyclic temporal shift (Ma et al., CVPR 2024, section 3.2)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from workbench.models.layers import Conv, iter_overlapping_chunks, pool_strips, scale_to_unit_range
from workbench.models.network import run_block

# A longer sequence is processed in chunks, so that memory does not grow with it.
CHUNK_FRAMES = 256


def _roll_quarter(source: Tensor, target: Tensor, step: int) -> Tensor:
    quarter = source.shape[1] // 4
    target[:, :quarter].movedim(1, -1).copy_(source[:, :quarter].movedim(1, -1).roll(step, 1))
    return target


class _Shift(torch.autograd.Function):
    """Autograd's own slicing would fill and add a whole tensor of zeros, and lose the channels-last layout."""

    @staticmethod
    def forward(ctx: Any, feature_map: Tensor) -> Tensor:
        return _roll_quarter(feature_map, feature_map.clone(), 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _roll_quarter(gradient, gradient.clone(), -1)


def temporal_shift(feature_map: Tensor) -> Tensor:
    """Give each frame the first quarter of the channels of the frame before; the first frame gets the last's.

    ``feature_map`` is (batch, channel, frame, height, width).
    """
    if torch.compiler.is_compiling():  # this form fuses with the neighbouring kernels
        is_shifted = torch.arange(feature_map.shape[1], device=feature_map.device) < feature_map.shape[1] // 4
        return torch.where(is_shifted[:, None, None, None], feature_map.roll(1, 2), feature_map)
    return _Shift.apply(feature_map)


class Bottleneck(nn.Module):
    def __init__(self, in_channels: int, width: int, stride: int, *, shift: bool, depth: int) -> None:
        super().__init__()
        self.shift = shift
        self.reduce = Conv(in_channels, width, (1, 1, 1))
        self.mix = Conv(width, width, (depth, 3, 3), (1, stride, stride))
        self.expand = Conv(width, width, (1, 1, 1))
        needs_projection = in_channels != width or stride != 1
        self.shortcut = (
            Conv(in_channels, width, (1, 1, 1), (1, stride, stride), activation="none") if needs_projection else None
        )

    def forward(self, feature_map: Tensor) -> Tensor:
        inner = self.reduce(feature_map)
        if self.shift:
            inner = temporal_shift(inner) if inner.requires_grad else _roll_quarter(inner, inner, 1)
        return self.expand(self.mix(inner), feature_map if self.shortcut is None else self.shortcut(feature_map))


class Backbone(nn.Module):
    """Clips (batch, frame, height, width) to features (batch, frame, part, channel) in float32."""

    def __init__(
        self,
        widths: Sequence[int],
        depths: Sequence[int],
        strides: Sequence[int],
        *,
        stem_stride: int,
        parts: int,
        shift: bool,
        convolution: str,
    ) -> None:
        super().__init__()
        depth, side = 3 if convolution == "3d" else 1, stem_stride + 2
        self.stem = Conv(1, widths[0], (depth, side, side), (1, stem_stride, stem_stride), padding=(depth // 2, 1, 1))
        self.blocks = nn.ModuleList()
        in_channels = widths[0]
        for width, count, stride in zip(widths, depths, strides, strict=True):
            for index in range(count):
                self.blocks.append(Bottleneck(in_channels, width, 1 if index else stride, shift=shift, depth=depth))
                in_channels = width
        self.parts = parts
        self.receptive_radius = 1 + 2 * len(self.blocks)  # in frames
        self.grad_checkpointing = False

    def _forward_chunk(self, clips: Tensor) -> Tensor:
        feature_map = self.stem(scale_to_unit_range(clips).unsqueeze(-1).movedim(-1, 1))
        for block in self.blocks:
            feature_map = run_block(block, feature_map, self.grad_checkpointing)
        return pool_strips(feature_map, self.parts)

    def forward(self, clips: Tensor) -> Tensor:
        frame_count, radius = clips.shape[1], self.receptive_radius
        if self.training or frame_count <= CHUNK_FRAMES + 4 * radius:
            return self._forward_chunk(clips)
        # temporal_shift is cyclic: run the first and last 2 * radius frames as one clip, and keep the outer radius
        # out_channels at each end.
        ends = self._forward_chunk(torch.cat([clips[:, : 2 * radius], clips[:, -2 * radius :]], dim=1))
        features = ends.new_empty(len(clips), frame_count, *ends.shape[2:])
        for chunk, valid in iter_overlapping_chunks(frame_count, CHUNK_FRAMES, radius):
            features[:, chunk][:, valid] = self._forward_chunk(clips[:, chunk])[:, valid]
        features[:, :radius], features[:, -radius:] = ends[:, :radius], ends[:, -radius:]
        return features
