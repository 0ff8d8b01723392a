"""The contract of the built-in networks, after timm's, and the one way to run any network."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from workbench.core.errors import WorkbenchError
from workbench.models.layers import scale_to_unit_range
from workbench.models.prompts import Choice

ACTIVATIONS: ContextVar[dict[str, Any] | None] = ContextVar("activations", default=None)


class Encoded(NamedTuple):
    embedding: Tensor  # (batch, part, channel)
    prompts: Choice | None = None


@contextmanager
def share_activations(activations: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Let the head cache results in this dict between calls, and record its ``attention`` if that key is present."""
    token = ACTIVATIONS.set(activations)
    try:
        yield activations
    finally:
        ACTIVATIONS.reset(token)


def get_cached_activation[T](name: str, features: Tensor, compute: Callable[[], T]) -> T:
    """Return ``compute()``, which depends on neither window nor k. ``share_activations`` keeps it for ``features``."""
    if (activations := ACTIVATIONS.get()) is None:
        return compute()
    if name not in activations or activations[name][0] is not features:
        activations[name] = features, compute()
    return activations[name][1]


@contextmanager
def _freeze_running_statistics(block: nn.Module) -> Iterator[None]:
    """Recomputing a block must not count its batch twice in the running statistics."""
    norms = [module for module in block.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    momenta = [norm.momentum for norm in norms]
    try:
        for norm in norms:
            norm.momentum = 0.0
        yield
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum


def run_block(block: nn.Module, feature_map: Tensor, grad_checkpointing: bool) -> Tensor:
    if not (grad_checkpointing and torch.is_grad_enabled()):
        return block(feature_map)
    return checkpoint(
        block, feature_map, use_reentrant=False, context_fn=lambda: (nullcontext(), _freeze_running_statistics(block))
    )


class Network(nn.Module):
    """Maps clips (batch, frame, 64, 64) in 0 to 1 to embeddings (batch, part, channel), in two steps."""

    grad_checkpointing = False
    forward_features: Callable[[Tensor], Tensor]
    forward_head: Callable[..., Any]

    def forward(self, clips: Tensor) -> Any:
        return self.forward_head(self.forward_features(clips))

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Recompute each block in the backward pass: slower, in much less memory."""
        for module in self.modules():
            if hasattr(module, "grad_checkpointing"):
                module.grad_checkpointing = enable  # type: ignore[assignment]


@runtime_checkable
class Traceable(Protocol):
    """A network whose head takes a window and k, on features (batch, frame, part, channel)."""

    window: int | None
    k: int
    pool_size: int

    def validate_settings(self, window: int | None, k: int) -> tuple[int | None, int]: ...
    def select_prompts(self, features: Tensor, k: int) -> Choice: ...
    def initialize_keys(self, queries: Tensor) -> None: ...
    def forward_features(self, clips: Tensor) -> Tensor: ...
    def forward_head(self, features: Tensor, window: int | None, k: int) -> Encoded: ...


def prepare_clips(network: nn.Module, clips: Tensor) -> Tensor:
    # The flag is not inherited, because a subclass's own methods expect floats.
    return clips if vars(type(network)).get("accepts_uint8") else scale_to_unit_range(clips)


def encode(network: nn.Module, clips: Tensor, **settings: Any) -> Encoded:
    """Run any network. A user's own may return just (batch, channel) or (batch, part, channel)."""
    result = network(prepare_clips(network, clips), **settings)
    if isinstance(result, Encoded):
        return result
    if not isinstance(result, Tensor) or result.ndim not in (2, 3) or len(result) != len(clips):
        raise WorkbenchError(
            f"{type(network).__name__} returned {getattr(result, 'shape', type(result).__name__)}. Its forward must "
            "map clips (batch, frame, 64, 64) to a tensor of (batch, channel) or (batch, part, channel)."
        )
    return Encoded((result if result.ndim == 3 else result.unsqueeze(1)).float())
