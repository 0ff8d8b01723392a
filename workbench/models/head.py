"""VPNet's head: attend to the prompts and within a window, pool over time, and project each part."""

from functools import reduce

import torch
from torch import Tensor, nn

from workbench.core.device import linear
from workbench.models.attention import MaskFunction, get_mask_radius, window_mask, windowed_attention
from workbench.models.layers import PartLinear, iter_overlapping_chunks
from workbench.models.network import ACTIVATIONS, get_cached_activation
from workbench.models.prompts import PromptPool

CHUNK_FRAMES = 512  # a longer sequence is processed in chunks, so that memory does not grow with it


class AttentionHead(nn.Module):
    """One pre-norm attention layer, shared by the parts. Features are (batch, frame, part, channel)."""

    def __init__(
        self, sizes: tuple[int, int, int], *, heads: int, pool_size: int, temporal_pooling: str, residual: bool
    ) -> None:
        super().__init__()
        part_count, channel_count, _ = sizes
        self.heads, self.temporal_pooling, self.residual = heads, temporal_pooling, residual
        self.pool = PromptPool(part_count, pool_size, channel_count)
        self.norm = nn.LayerNorm(channel_count)
        self.qkv = nn.Linear(channel_count, 3 * channel_count)
        self.merge = nn.Linear(channel_count, channel_count)
        self.project = PartLinear(*sizes)

    def _compute_qkv(self, tokens: Tensor) -> Tensor:
        """Map (batch, token, part, channel) to queries, keys and values: (3, batch, part x head, token, channel)."""
        qkv = linear(self.norm(tokens), self.qkv.weight, self.qkv.bias)
        return qkv.unflatten(-1, (3, self.heads, -1)).permute(3, 0, 2, 4, 1, 5).flatten(2, 3)

    def _get_shared_qkv(self, features: Tensor) -> Tensor | None:
        """The frames' qkv depends on neither window nor k, so a trace keeps it."""
        if ACTIVATIONS.get() is None:
            return None
        return get_cached_activation("qkv", features, lambda: self._compute_qkv(features).contiguous())

    def _compute_dense_attention(self, qkv: Tensor, mask: Tensor, part_slice: slice) -> Tensor:
        queries, keys, _ = qkv.unflatten(2, (-1, self.heads))[:, :, part_slice]
        scores = queries @ keys.mT / queries.shape[-1] ** 0.5
        return scores.masked_fill_(~mask.to(scores.device), -torch.inf).softmax(-1).nan_to_num_(0)

    def forward(
        self, features: Tensor, prompt_indices: Tensor, window: int | None, compute_mask: MaskFunction
    ) -> Tensor:
        frame_count, k = features.shape[1], prompt_indices.shape[-1]
        parts = torch.arange(features.shape[2], device=features.device)
        prompt_qkv = self._compute_qkv(self.pool.values[parts, prompt_indices.transpose(1, 2)])
        shared_qkv, activations = self._get_shared_qkv(features), ACTIVATIONS.get() or {}
        if shared_qkv is not None and "attention" in activations:
            mask = activations["mask"] = window_mask(frame_count, k, window, compute_mask)
            activations["prompt_count"] = k
            tokens = torch.cat([prompt_qkv, shared_qkv], dim=3)
            activations["attention"] = self._compute_dense_attention(tokens, mask, activations["part_slice"])

        radius, pooled = get_mask_radius(frame_count, window, compute_mask), []
        for chunk, valid in iter_overlapping_chunks(frame_count, max(CHUNK_FRAMES, 4 * radius), radius):
            inputs = features[:, chunk]
            queries, keys, values = self._compute_qkv(inputs) if shared_qkv is None else shared_qkv[..., chunk, :]
            attended = windowed_attention(queries, keys, values, prompt_qkv[1], prompt_qkv[2], window, compute_mask)
            pooled.append(self._pool_chunk(attended.transpose(1, 2).reshape(inputs.shape)[:, valid], inputs[:, valid]))
        if self.temporal_pooling == "max":
            return self.project(reduce(torch.maximum, pooled))
        return self.project(reduce(torch.add, pooled) / frame_count)

    def _pool_chunk(self, attended: Tensor, inputs: Tensor) -> Tensor:
        """Return the maximum, or the sum, of the layer's output over these frames."""
        if self.temporal_pooling == "max":
            outputs = linear(attended, self.merge.weight, self.merge.bias)
            return (outputs.add_(inputs) if self.residual else outputs).amax(1)
        outputs = self.merge(attended.mean(1)) * attended.shape[1]  # a linear map commutes with the mean
        return outputs + inputs.sum(1) if self.residual else outputs


class MaxMeanHead(nn.Module):
    """The paper's ablation of the whole head: no prompts and no attention."""

    def __init__(self, sizes: tuple[int, int, int]) -> None:
        super().__init__()
        self.project = PartLinear(*sizes)

    def forward(self, features: Tensor) -> Tensor:
        return self.project(features.amax(1) + features.mean(1))
