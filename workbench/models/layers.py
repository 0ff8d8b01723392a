"""Layers that the networks share."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from workbench.core.device import has_fused_kernels
from workbench.data.alignment import CUT

LEAK = 0.01
# At inference, this many frames at a time keep the activations in a CPU's cache, or a GPU busy.
CPU_CHUNK_FRAMES, GPU_CHUNK_FRAMES = 16, 512


def to_channels_last(feature_map: Tensor) -> Tensor:
    return feature_map.contiguous(
        memory_format=torch.channels_last if feature_map.ndim == 4 else torch.channels_last_3d
    )


def scale_to_unit_range(clips: Tensor) -> Tensor:
    """Frames in 0 to 1, from bytes or from frames that are so already."""
    return clips.float().div_(255) if clips.dtype == torch.uint8 else clips


def crop_sides(clips: Tensor) -> Tensor:
    """64 x 64 frames as 64 x 44."""
    return clips[..., CUT:-CUT]


class Conv(nn.Module):
    """A 2D or 3D convolution, then batch norm, a shortcut and an activation, each if asked for."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: Any,
        stride: Any = 1,
        *,
        padding: Any = None,
        norm: bool = True,
        activation: str = "relu",
    ) -> None:
        super().__init__()
        conv_type, norm_type = (nn.Conv2d, nn.BatchNorm2d) if len(kernel) == 2 else (nn.Conv3d, nn.BatchNorm3d)
        padding = tuple((size - 1) // 2 for size in kernel) if padding is None else padding
        self.conv: Any = conv_type(in_channels, out_channels, kernel, stride, padding, bias=False)
        self.norm: Any = norm_type(out_channels) if norm else None
        self.activation = activation
        self.frozen = False
        nn.init.xavier_uniform_(self.conv.weight)

    def freeze(self, dtype: torch.dtype) -> None:
        """Fold the norm into the weights and cast them, for inference only."""
        if self.norm is not None:
            self.conv, self.norm = fuse_conv_bn_eval(self.conv, self.norm), None
        self.conv.weight.data = to_channels_last(self.conv.weight.data)
        self.conv.to(dtype)
        self.frozen = True

    def forward(self, feature_map: Tensor, shortcut: Tensor | None = None) -> Tensor:
        if self.frozen:
            feature_map = feature_map.to(self.conv.weight.dtype)
            if has_fused_kernels(feature_map):
                return self._forward_fused(to_channels_last(feature_map), shortcut)
        feature_map = self._convolve(feature_map)
        feature_map = feature_map if self.norm is None else self.norm(feature_map)
        feature_map = feature_map if shortcut is None else feature_map.add_(shortcut)
        if self.activation == "none":
            return feature_map
        return feature_map.relu_() if self.activation == "relu" else F.leaky_relu_(feature_map, LEAK)

    def _convolve(self, feature_map: Tensor) -> Tensor:
        conv = self.conv
        if max(conv.kernel_size) > 1 or max(conv.stride) == 1 or conv.in_channels >= 8:
            return conv(feature_map)
        # oneDNN's AVX2 backward pass hangs on a strided, channels-last 1 x 1 convolution of under 8 channels.
        strides = (1, 1, *conv.stride)
        subsampled = feature_map[tuple(slice(None, None, stride) for stride in strides)]
        return (F.conv2d if feature_map.ndim == 4 else F.conv3d)(subsampled, conv.weight, conv.bias)

    def _forward_fused(self, feature_map: Tensor, shortcut: Tensor | None) -> Tensor:
        """The result is written over the shortcut."""
        conv, kernel = self.conv, torch.ops.mkldnn._convolution_pointwise
        weights = (conv.weight, conv.bias, conv.padding, conv.stride, conv.dilation, 1)
        scalars = [LEAK] if self.activation == "leaky_relu" else []
        if shortcut is None:
            return kernel(feature_map, *weights, self.activation, scalars, "")
        in_place = torch.ops.mkldnn._convolution_pointwise_.binary
        return in_place(shortcut, feature_map, *weights, "add", None, self.activation, scalars, "")


class PartLinear(nn.Module):
    """A separate matrix for each part: (batch, part, in_channels) to (batch, part, out_channels), in float32."""

    def __init__(self, parts: int, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(parts, in_channels, out_channels))
        nn.init.xavier_uniform_(self.weight)

    def forward(self, parts: Tensor) -> Tensor:
        with torch.autocast(parts.device.type, enabled=False):
            return torch.einsum("bpi,pio->bpo", parts.float(), self.weight)


def pool_strips(feature_map: Tensor, strips: int) -> Tensor:
    """Mean plus max of each horizontal strip: (batch, channel, ..., height, width) to (batch, ..., strip, channel)."""
    cells = feature_map.movedim(1, -1).flatten(-3, -2).unflatten(-2, (strips, -1))
    max_pooled = cells.max(-2).values if cells.requires_grad else cells.amax(-2)  # each is the faster in its case
    return cells.mean(-2, dtype=torch.float32) + max_pooled.float()


def iter_overlapping_chunks(length: int, size: int, overlap: int) -> Iterator[tuple[slice, slice]]:
    """Split ``length`` steps into even chunks. Yield each one with its overlap, and the slice of it that is valid."""
    count = -(-length // size)
    for chunk in range(count):
        start, stop = chunk * length // count, (chunk + 1) * length // count
        first = max(start - overlap, 0)
        yield slice(first, min(stop + overlap, length)), slice(start - first, stop - first)


def iter_frame_chunks(clips: Tensor, training: bool) -> Iterator[Tensor]:
    """The cut frames as (batch x frame, 1, 64, 44) images: all at once in training, else a run of frames at a time."""
    size = max((CPU_CHUNK_FRAMES if clips.is_cpu else GPU_CHUNK_FRAMES) // len(clips), 1)
    for chunk in crop_sides(clips).split(clips.shape[1] if training else size, dim=1):
        yield chunk.flatten(0, 1).unsqueeze(-1).movedim(-1, 1)


def compute_running_max(feature_map: Tensor, batch: int, previous_max: Tensor | None) -> Tensor:
    max_pooled = feature_map.movedim(1, -1).unflatten(0, (batch, -1)).amax(1).movedim(-1, 1)
    return max_pooled if previous_max is None else torch.maximum(max_pooled, previous_max)


def make_plain_conv(in_channels: int, out_channels: int, *kernel: int) -> Conv:
    return Conv(in_channels, out_channels, kernel, norm=False, activation="leaky_relu")


def apply_by_strips(layer: nn.Module, feature_map: Tensor, strips: int) -> Tensor:
    """Apply a convolution to each horizontal strip as a picture of its own, so that each is padded with zeros."""
    if strips == 1:
        return layer(feature_map)
    stacked = feature_map.movedim(1, -1).unflatten(-3, (strips, -1)).movedim(-4, 1).flatten(0, 1)
    result = layer(stacked.movedim(-1, 1)).movedim(1, -1)
    return result.unflatten(0, (-1, strips)).movedim(1, -4).flatten(-4, -3).movedim(-1, 1)
