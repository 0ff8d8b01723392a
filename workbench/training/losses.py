"""VPNet's three losses (its equation 10), and the optional ones beside them. All in float32."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.core.distributed import gather
from workbench.models.network import Encoded
from workbench.training.recipes import Recipe

# From embeddings (batch, part, channel) and class numbers (batch) to one number, already weighted.
ExtraLoss = Callable[[Tensor, Tensor], Tensor]
LOGIT_SCALE = 16
SMOOTHING = 0.1
NEIGHBOUR_SCALE = 16


def compute_part_distances(embedding: Tensor) -> Tensor:
    """Return (part, batch, batch), with a gradient that stays finite at zero."""
    parts = (embedding - embedding.mean(0)).transpose(0, 1)
    norms = parts.square().sum(-1)
    squared = norms[:, :, None] + norms[:, None] - 2 * parts @ parts.transpose(1, 2)
    return squared.clamp(min=1e-12).sqrt() * (1 - torch.eye(len(embedding), device=embedding.device))


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Boolean indexing would synchronize a GPU with the host."""
    return (values * mask).sum() / mask.expand_as(values).sum()


def triplet_loss(
    distances: Tensor, same: Tensor, margin: float, take_count: int | None = None
) -> tuple[Tensor, Tensor]:
    """Batch-all: return the mean over parts of each part's mean non-zero hinge, and the fraction that are active.

    Giving ``take_count``, the number of sequences of each subject, avoids a synchronization with the host.
    """
    take_count = take_count or int(same[0].sum())
    ordered = distances.gather(2, (~same).byte().argsort(dim=1, stable=True).expand_as(distances))
    positive, negative = ordered[..., :take_count], ordered[..., take_count:]
    hinges = (margin + positive[..., None] - negative[:, :, None]).relu().flatten(1)
    active_count = (hinges > 0).sum(1)
    return (hinges.sum(1) / active_count.clamp(min=1)).mean(), active_count.sum() / hinges.numel()


def compute_neighbour_loss(distances: Tensor, same: Tensor) -> Tensor:
    """A softmax of each positive against all negatives, over the distance that retrieval uses."""
    overall = distances.mean(0)
    logits = -NEIGHBOUR_SCALE * overall / _compute_masked_mean(overall, ~same)
    negatives = logits.masked_fill(same, -torch.inf).logsumexp(1, keepdim=True)
    is_positive = same & ~torch.eye(len(same), dtype=torch.bool, device=same.device)
    return _compute_masked_mean(F.softplus(negatives - logits), is_positive)


class BNNeck(nn.Module):
    """Batch norm over all parts' channels, then each part's cosine with its own class weights: (batch, class, part)."""

    def __init__(self, parts: int, channels: int, classes: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(parts * channels)
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(parts, channels, classes)))

    def forward(self, embedding: Tensor) -> Tensor:
        normed = F.normalize(self.norm(embedding.flatten(1)).view_as(embedding), dim=-1)
        return torch.einsum("bpc,pcn->bnp", normed, F.normalize(self.weight, dim=1))


class Objective(nn.Module):
    """The total ``loss``, each term, and two diagnostics. Every process computes them on the whole batch.

    Stored subjects have classes for the cross-entropy. Generated ones have ``target_count`` parameters to regress.
    """

    def __init__(
        self,
        recipe: Recipe,
        shape: torch.Size,
        class_count: int,
        extras: Mapping[str, ExtraLoss],
        target_count: int = 0,
    ) -> None:
        super().__init__()
        self.recipe, self.extras = recipe, dict(extras)
        self.neck = BNNeck(shape[0], shape[1], class_count) if recipe.class_weight and class_count else None
        self.regressor: nn.Module | None = None
        if recipe.regression_weight and target_count:  # normalized, because the other losses fix no scale
            width = shape.numel()
            self.regressor = nn.Sequential(nn.BatchNorm1d(width, affine=False), nn.Linear(width, target_count))
        self.learnt_extras = nn.ModuleList(loss for loss in extras.values() if isinstance(loss, nn.Module))

    def forward(self, encoded: Encoded, classes: Tensor, targets: Tensor | None = None) -> dict[str, Tensor]:
        recipe = self.recipe
        with torch.autocast(classes.device.type, enabled=False):
            embedding = gather(encoded.embedding.float())
            distances, same = compute_part_distances(embedding), classes[:, None] == classes
            triplet, active_fraction = triplet_loss(distances, same, recipe.margin, recipe.batch[1])
            terms = {"triplet": (1.0, triplet)}
            if encoded.prompts is not None:
                terms["key"] = (recipe.key_weight, encoded.prompts.key_loss())
            if self.neck is not None:
                labels = classes[:, None].expand(-1, embedding.shape[1])
                entropy = F.cross_entropy(LOGIT_SCALE * self.neck(embedding), labels, label_smoothing=SMOOTHING)
                terms["cross_entropy"] = (recipe.class_weight, entropy)
            if recipe.neighbour_weight:
                terms["neighbour"] = (recipe.neighbour_weight, compute_neighbour_loss(distances, same))
            if self.regressor is not None and targets is not None:
                terms["regression"] = (
                    recipe.regression_weight,
                    F.mse_loss(self.regressor(embedding.flatten(1)), targets),
                )
            terms |= {name: (1.0, loss(embedding, classes)) for name, loss in self.extras.items()}
            return {
                "loss": torch.stack([weight * term for weight, term in terms.values()]).sum(),
                **{name: term.detach() for name, (_, term) in terms.items()},
                "active_triplets": 100 * active_fraction,
                "spread": _compute_masked_mean(distances.detach(), ~same),
            }
