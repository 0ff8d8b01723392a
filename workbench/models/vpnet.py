"""VPNet (Ma et al., "Learning Visual Prompt for Gait Recognition", CVPR 2024)."""

import math
from collections.abc import Sequence
from types import EllipsisType

import torch
from torch import Tensor

from workbench.core.distributed import gather
from workbench.core.errors import WorkbenchError
from workbench.core.validation import validate_choice, validate_integer
from workbench.data.alignment import SIZE
from workbench.data.limits import MAX_SEQUENCE_FRAMES
from workbench.models.attention import is_within_window
from workbench.models.backbone import Backbone
from workbench.models.head import AttentionHead, MaxMeanHead
from workbench.models.layers import crop_sides
from workbench.models.network import Encoded, Network, get_cached_activation
from workbench.models.prompts import Choice

Window = int | EllipsisType | None  # None is no mask, so ... stands for the network's own window


class VPNet(Network):
    """The torch module to subclass: clips (batch, frame, 64, 64) in 0 to 1, to embeddings (batch, part, channel).

    Training, traces, explorers and figures all go through ``forward_features``, ``forward_head`` and the two hooks,
    ``compute_mask`` and ``select_prompts``.

    Parameters
    ----------
    widths, depths, strides
        Channels, bottlenecks and spatial stride of each stage.
    stem_stride, cut
        The first convolution's stride, and whether frames are cropped to 64 x 44.
    parts, channels
        The shape of an embedding.
    heads, pool_size, window, k
        Attention heads, prompts in each part's pool, frames in the window, and prompts selected.
    temporal_pooling, residual
        ``"mean"`` or ``"max"`` over frames, and whether the attention layer adds its input. The paper states neither.
    shift, convolution, head
        ``False``, ``"2d"`` and ``"max+mean"`` are the paper's ablations, as are ``window=None`` and ``k=0``.

    Examples
    --------
    >>> import torch
    >>> wb.models.VPNet(widths=(8, 8, 16), channels=4).eval()(torch.zeros(1, 5, 64, 64)).embedding.shape
    torch.Size([1, 16, 4])
    """

    accepts_uint8 = True  # it converts a chunk at a time, which saves a float copy of a long sequence

    def __init__(
        self,
        *,
        widths: Sequence[int] = (64, 128, 256),
        depths: Sequence[int] = (1, 1, 1),
        strides: Sequence[int] = (1, 2, 2),
        stem_stride: int = 1,
        cut: bool = False,
        parts: int = 16,
        channels: int = 256,
        heads: int = 8,
        pool_size: int = 32,
        window: int | None = 32,
        k: int = 6,
        shift: bool = True,
        convolution: str = "3d",
        head: str = "attention",
        temporal_pooling: str = "mean",
        residual: bool = False,
    ) -> None:
        super().__init__()
        validate_choice("convolution", convolution, ("2d", "3d"))
        validate_choice("head", head, ("attention", "max+mean"))
        validate_choice("temporal_pooling", temporal_pooling, ("mean", "max"))
        for name, flag in {"cut": cut, "shift": shift, "residual": residual}.items():
            if flag not in (True, False):
                raise WorkbenchError(f"{name}={flag!r} must be True or False.")
        if not len(widths) == len(depths) == len(strides):
            raise WorkbenchError("widths, depths and strides need one entry for each stage. Give them equal lengths.")
        row_count = SIZE // (stem_stride * math.prod(strides))
        if row_count % validate_integer("parts", parts, 1, row_count):
            raise WorkbenchError(f"parts={parts} does not divide the feature map's {row_count} rows. Use a power of 2.")
        if widths[-1] % validate_integer("heads", heads, 1):
            raise WorkbenchError(f"heads={heads} does not divide the {widths[-1]} channels. Use a number that does.")
        self.cut, self.pool_size = cut, validate_integer("pool_size", pool_size, 1)
        self.window, self.k = self.validate_settings(window, k)
        self.backbone = Backbone(
            widths, depths, strides, stem_stride=stem_stride, parts=parts, shift=shift, convolution=convolution
        )
        sizes = (parts, widths[-1], validate_integer("channels", channels, 1))
        self.head: AttentionHead | MaxMeanHead
        if head == "attention":
            self.head = AttentionHead(
                sizes, heads=heads, pool_size=pool_size, temporal_pooling=temporal_pooling, residual=residual
            )
        else:
            self.head = MaxMeanHead(sizes)

    def validate_settings(self, window: int | None, k: int) -> tuple[int | None, int]:
        if window is not None:
            window = validate_integer("window", window, 1, 2 * MAX_SEQUENCE_FRAMES)
        return window, validate_integer("k", k, 0, self.pool_size)

    def compute_mask(self, offsets: Tensor, window: int | None) -> Tensor:
        """Hook: return True where a frame attends to the frame ``offsets`` after it. Prompts are always visible."""
        return is_within_window(offsets, window)

    def select_prompts(self, features: Tensor, k: int) -> Choice:
        """Hook: return the prompts for features (batch, frame, part, channel). ``chosen`` is (batch, part, k)."""
        assert isinstance(self.head, AttentionHead)
        query = get_cached_activation("query", features, lambda: features.mean(1))
        return self.head.pool.choose(query.clone(), k)  # a subclass may edit the query in place

    def forward_features(self, clips: Tensor) -> Tensor:
        """Return features (batch, frame, part, channel). They must not depend on window or k."""
        return self.backbone(crop_sides(clips) if self.cut else clips)

    def forward_head(self, features: Tensor, window: int | None, k: int) -> Encoded:
        """Always in float32, because near-ties in the top k flip in bfloat16."""
        with torch.autocast(features.device.type, enabled=False):
            if isinstance(self.head, MaxMeanHead):
                return Encoded(self.head(features))
            choice = self.select_prompts(features, k)
            return Encoded(self.head(features, choice.chosen, window, self.compute_mask), choice)

    def forward(self, clips: Tensor, window: Window = ..., k: int | None = None) -> Encoded:
        settings = self.validate_settings(self.window if window is ... else window, self.k if k is None else k)
        return self.forward_head(self.forward_features(clips), *settings)

    @torch.no_grad()
    def initialize_keys(self, queries: Tensor) -> None:
        """Set each part's keys to random rows of ``queries`` (sequence, part, channel), distinct if possible."""
        assert isinstance(self.head, AttentionHead)
        for part, keys in enumerate(self.head.pool.keys):
            keys.copy_(queries[torch.randperm(len(queries))[torch.arange(len(keys)) % len(queries)], part])

    def finish_step(self, choice: Choice, seed: int) -> dict[str, Tensor]:
        """Restart unused prompts after an optimizer step, and return the pool's statistics for the history."""
        assert isinstance(self.head, AttentionHead)
        pool, generator = self.head.pool, torch.Generator(choice.query.device).manual_seed(seed)
        pool.restart_unused(gather(choice.query), gather(choice.chosen), generator)
        return {"prompts_in_use": 100 * (pool.usage > 0.01).float().mean(), "restarts": pool.restarts}
