"""Evidence as a Dirichlet distribution, with α = evidence + 1 (Lin et al., arXiv 2211.08007, equations 2, 3 and 7)."""

import torch
from torch import Tensor
from torch.distributions import Dirichlet, kl_divergence

ANNEALING_ROUND_COUNT = 10


def masses(evidence: Tensor) -> Tensor:
    """Return the belief e / S of each class, followed by the uncertainty K / S. They sum to 1."""
    weights = torch.cat([evidence, torch.full_like(evidence[..., :1], evidence.shape[-1])], dim=-1)
    return weights / weights.sum(-1, keepdim=True)


def squared_error(evidence: Tensor, truth: Tensor) -> Tensor:
    """Return the expected squared distance from the one-hot ``truth`` to a sample of the Dirichlet."""
    strength = (evidence + 1).sum(-1, keepdim=True)
    mean = (evidence + 1) / strength
    return ((truth - mean).square() + mean * (1 - mean) / (strength + 1)).sum(-1)


def misleading_kl(evidence: Tensor, truth: Tensor) -> Tensor:
    """Return the KL divergence from the uniform Dirichlet, after removing the evidence for the one-hot ``truth``."""
    alpha = 1 + (1 - truth) * evidence
    uniform = Dirichlet(alpha.new_ones(alpha.shape[-1]), validate_args=False)
    return kl_divergence(Dirichlet(alpha, validate_args=False), uniform)


def annealing(round_number: float) -> float:
    """Return the weight of the KL term, which rises linearly from 0 to 1."""
    return min(1.0, round_number / ANNEALING_ROUND_COUNT)


def compute_evidential_loss(evidence: Tensor, truth: Tensor, kl_weight: float) -> Tensor:
    return (squared_error(evidence, truth) + kl_weight * misleading_kl(evidence, truth)).mean()


def encode_one_hot(is_match: Tensor) -> Tensor:
    """Return one-hot rows over (match, mismatch)."""
    return torch.stack([is_match, ~is_match], dim=-1).float()
