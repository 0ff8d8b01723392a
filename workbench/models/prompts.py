"""VPNet's pools of key-value prompts, one for each body part (Ma et al., CVPR 2024, equations 3 to 5 and 9)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

RESTART_BELOW = 0.001
USAGE_DECAY = 0.95


class Choice(NamedTuple):
    query: Tensor  # (batch, part, channel): the feature averaged over time
    similarity: Tensor  # (batch, part, prompt): its cosine with every key
    chosen: Tensor  # (batch, part, k), best first

    def key_loss(self) -> Tensor:
        """Pulls the chosen keys towards their query: summed over k, averaged over batch and parts."""
        return -self.similarity.gather(-1, self.chosen).sum(-1).mean()


class PromptPool(nn.Module):
    usage: Tensor
    restarts: Tensor

    def __init__(self, parts: int, size: int, channels: int) -> None:
        super().__init__()
        self.keys = nn.Parameter(torch.randn(parts, size, channels) / channels**0.5)
        self.values = nn.Parameter(torch.randn(parts, size, channels))
        self.register_buffer("usage", torch.full((parts, size), 1 / size))
        self.register_buffer("restarts", torch.tensor(0))

    def choose(self, query: Tensor, k: int) -> Choice:
        query = query.detach()
        similarity = torch.einsum("bpc,pnc->bpn", F.normalize(query, dim=-1), F.normalize(self.keys, dim=-1))
        return Choice(query, similarity, similarity.topk(k, dim=-1).indices)

    @torch.no_grad()
    def restart_unused(self, query: Tensor, chosen: Tensor, generator: torch.Generator) -> None:
        """Update each key's running fraction of sequences, and move keys that fall out of use onto a query."""
        (part_count, size), device = self.usage.shape, query.device
        fraction = torch.zeros(len(query), part_count, size, device=device).scatter_(-1, chosen, 1.0).mean(0)
        self.usage.lerp_(fraction, 1 - USAGE_DECAY)
        unused = self.usage < RESTART_BELOW
        query_indices = torch.randint(len(query), (part_count, size), generator=generator, device=device)
        new_keys = F.normalize(query[query_indices, torch.arange(part_count, device=device)[:, None]], dim=-1)
        # A little noise keeps two keys that drew the same query from tying for ever.
        new_keys += 1e-3 * torch.randn(new_keys.shape, generator=generator, device=device)
        self.keys.copy_(torch.where(unused[..., None], new_keys, self.keys))
        self.usage.masked_fill_(unused, 1 / size)
        self.restarts += unused.sum()
