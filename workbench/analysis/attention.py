"""The window mask and the attention under it, as labelled arrays."""

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from workbench.core.errors import WorkbenchError
from workbench.core.validation import validate_integer
from workbench.models.attention import window_mask
from workbench.models.network import Traceable, share_activations

HIDDEN, PROMPT_BRANCH, WINDOW_BRANCH = range(3)
MAX_WEIGHTS_PER_HEAD = 1 << 25


def label_mask(mask: Tensor, k: int) -> xr.DataArray:
    """Return the branch through which each token sees another. Prompts are numbered -k to -1, and frames from 0."""
    tokens = np.arange(-k, len(mask) - k)
    branch = np.where(tokens < 0, PROMPT_BRANCH, WINDOW_BRANCH).astype(np.int8)
    return xr.DataArray(mask.numpy() * branch, {"query": tokens, "key": tokens})


def make_window_branches(frame_count: int, k: int, window: int | None) -> xr.DataArray:
    return label_mask(window_mask(frame_count, k, window), k)


@torch.no_grad()
def compute_attention(network: Traceable, features: Tensor, part: int | None) -> xr.DataArray:
    """Return the attention that the head records in its own forward pass over one sequence's features."""
    frame_count, part_count = features.shape[:2]
    parts = range(part_count) if part is None else range(validate_integer("part", part, 0, part_count - 1), part + 1)
    if len(parts) * (frame_count + network.k) ** 2 > MAX_WEIGHTS_PER_HEAD:
        raise WorkbenchError(f"{frame_count:,} frames are too many to show. Pass part=, or use trace.shortened(1000).")
    with share_activations({"attention": None, "part_slice": slice(parts.start, parts.stop)}) as activations:
        network.forward_head(features[None], network.window, network.k)
    if activations["attention"] is None:
        raise WorkbenchError(f"{type(network).__name__} does not run VPNet's attention layer, so it has none to show.")
    weights, k = activations["attention"][0].cpu().numpy(), activations["prompt_count"]
    mask = label_mask(activations["mask"], k)
    axes = {"part": list(parts), "head": np.arange(weights.shape[1]), "query": mask["query"], "key": mask["key"]}
    prompt_percent = 100 * weights[:, :, k:, :k].sum(-1).mean(-1)
    return xr.DataArray(weights, axes, name="attention").assign_coords(
        mask=mask, prompt_share=(("part", "head"), prompt_percent)
    )
