import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.distributions import Dirichlet

from workbench.openset import dirichlet

evidence_vectors = st.lists(st.floats(0, 50), min_size=2, max_size=4).map(
    lambda values: torch.tensor(values, dtype=torch.double)
)


@given(evidence_vectors)
def test_kl_term_equals_scipy_entropy_deficit(evidence):
    truth = torch.eye(len(evidence), dtype=torch.double)[0]
    alpha = [1, *(evidence[1:] + 1).tolist()]
    expected = -stats.dirichlet(alpha).entropy() - math.lgamma(len(alpha))  # the uniform density is (K - 1)!
    assert dirichlet.misleading_kl(evidence, truth).item() == pytest.approx(expected, abs=1e-9)


@given(evidence_vectors)
def test_squared_error_equals_monte_carlo_estimate(evidence):
    torch.manual_seed(0)
    truth = torch.eye(len(evidence))[1]
    expected = (Dirichlet(evidence + 1).sample((40_000,)) - truth).square().sum(-1).mean()
    assert dirichlet.squared_error(evidence, truth).item() == pytest.approx(expected.item(), abs=0.012)


def test_masses_and_annealing():
    assert dirichlet.masses(torch.tensor([6.0, 2.0])).tolist() == pytest.approx([0.6, 0.2, 0.2])
    assert [dirichlet.annealing(round_number) for round_number in (0, 5, 10, 49)] == [0, 0.5, 1, 1]
