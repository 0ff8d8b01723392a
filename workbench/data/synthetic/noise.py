"""Seeded random tensors that are constant within a site, a subject, a take or a sequence."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Scope = Literal["site", "subject", "take", "sequence"]
SCOPES: tuple[Scope, ...] = ("site", "subject", "take", "sequence")
MAX_DEVIATIONS = 2.6


class Sampler:
    """Draws one row for each sequence of a batch.

    ``group_sizes`` gives the number of consecutive sequences that share a value in each scope. Each scope has its own
    generator, so equal site and subject seeds give the same subject in any batch, provided that no draw is conditional.
    """

    def __init__(
        self,
        sequence_count: int,
        group_sizes: Mapping[Scope, int],
        seeds: Mapping[Scope, Sequence[int]],
        device: torch.device,
    ) -> None:
        self.sequence_count, self.device, self._group_sizes = sequence_count, device, group_sizes
        self.generators = {
            scope: torch.Generator(device).manual_seed(
                int(np.random.default_rng([index, *seeds[scope]]).integers(1 << 62))
            )
            for index, scope in enumerate(SCOPES)
        }

    def _allocate(self, scope: Scope, column_count: int) -> Tensor:
        return torch.empty(-(-self.sequence_count // self._group_sizes[scope]), column_count, device=self.device)

    def _repeat(self, values: Tensor, scope: Scope) -> Tensor:
        return values[:, None].expand(-1, self._group_sizes[scope], -1).flatten(0, 1)[: self.sequence_count]

    def draw_normal(self, scope: Scope = "sequence", column_count: int = 1) -> Tensor:
        values = self._allocate(scope, column_count).normal_(generator=self.generators[scope])
        return self._repeat(values.clamp_(-MAX_DEVIATIONS, MAX_DEVIATIONS), scope)

    def draw_uniform(self, low: float = 0, high: float = 1, scope: Scope = "sequence") -> Tensor:
        return self._repeat(self._allocate(scope, 1).uniform_(low, high, generator=self.generators[scope]), scope)

    def draw_flag(self, probability: float | Tensor, scope: Scope = "sequence") -> Tensor:
        """Return 1.0 with this probability, else 0.0."""
        return (self.draw_uniform(scope=scope) < probability).float()

    def draw_curve(self, length: int, period: float) -> Tensor:
        """Return (sequence, length) noise of about unit deviation that is linear over ``period`` steps."""
        knots = self.draw_normal("sequence", int(length / period) + 2)[:, None]
        return 1.2 * F.interpolate(knots, size=length, mode="linear", align_corners=True)[:, 0]
