"""Attention under VPNet's context window mask (Ma et al., CVPR 2024, equations 6 to 8)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK_FRAMES = 48  # frames whose attention is computed together
MaskFunction = Callable[[Tensor, int | None], Tensor]  # (key index - query index, window) to visibility


def is_within_window(offsets: Tensor, window: int | None) -> Tensor:
    return torch.ones_like(offsets, dtype=torch.bool) if window is None else offsets.abs() <= window // 2


def get_mask_radius(frame_count: int, window: int | None, compute_mask: MaskFunction) -> int:
    """Return the largest offset that the mask allows. It is computed on the CPU, so a GPU does not synchronize."""
    offsets = torch.arange(1 - frame_count, frame_count)
    return int((offsets.abs() * compute_mask(offsets, window)).max())


def window_mask(frames: int, k: int, window: int | None, compute_mask: MaskFunction = is_within_window) -> Tensor:
    """Return the mask over k prompts followed by the frames, True where the row's token attends to the column's.

    Every token sees the prompts, and frame i sees frame j when abs(i - j) <= window // 2. None hides nothing.
    """
    indices = torch.arange(frames)
    mask = torch.ones(k + frames, k + frames, dtype=torch.bool)
    mask[:k, k:] = window is None
    mask[k:, k:] = compute_mask(indices - indices[:, None], window)
    return mask


def windowed_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    prompt_keys: Tensor,
    prompt_values: Tensor,
    window: int | None,
    compute_mask: MaskFunction = is_within_window,
) -> Tensor:
    """Return each frame's attention output. All tensors are (batch, head, token, channel).

    Each block of queries gets only the keys within the mask's radius, so the cost is O(T (window + k)).
    """
    frame_count, k = queries.shape[2], prompt_keys.shape[2]
    radius = get_mask_radius(frame_count, window, compute_mask)
    indices = torch.arange(frame_count, device=queries.device)
    is_unmasked = bool(compute_mask(torch.arange(1 - frame_count, frame_count), window).all())
    step = frame_count if is_unmasked or frame_count <= BLOCK_FRAMES + min(radius, 8 * BLOCK_FRAMES) else BLOCK_FRAMES
    outputs = []
    for start in range(0, frame_count, step):
        rows, columns = slice(start, start + step), slice(max(start - radius, 0), start + step + radius)
        mask = None
        if not is_unmasked:
            mask = F.pad(compute_mask(indices[columns] - indices[rows, None], window), (k, 0), value=True)
        block_keys = torch.cat([prompt_keys, keys[:, :, columns]], dim=2)
        block_values = torch.cat([prompt_values, values[:, :, columns]], dim=2)
        output = F.scaled_dot_product_attention(queries[:, :, rows], block_keys, block_values, mask)
        outputs.append(output.transpose(1, 2))
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)).transpose(1, 2)
