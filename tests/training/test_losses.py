import itertools

import numpy as np
import pytest
import torch

from workbench.training import RECIPES, Recipe
from workbench.training.losses import compute_part_distances, triplet_loss
from workbench.training.samplers import Sampler, take_consecutive_frames


def test_the_triplet_loss_equals_a_loop_over_all_triplets():
    embedding, classes = torch.randn(6, 2, 5, generator=torch.Generator().manual_seed(0)), [0, 0, 1, 1, 2, 2]
    means, active = [], 0
    for part in embedding.unbind(1):
        triplets = [
            (a, p, n) for a, p, n in itertools.product(range(6), repeat=3) if classes[a] == classes[p] != classes[n]
        ]
        hinges = [0.2 + float((part[a] - part[p]).norm() - (part[a] - part[n]).norm()) for a, p, n in triplets]
        means.append(np.mean(broken := [hinge for hinge in hinges if hinge > 0]))
        active += len(broken)
    loss, fraction = triplet_loss(
        compute_part_distances(embedding), torch.tensor(classes)[:, None] == torch.tensor(classes), 0.2
    )
    assert [loss.item(), fraction.item()] == pytest.approx([np.mean(means), active / (2 * 6 * 2 * 4)], rel=1e-4)


def test_batches_are_p_subjects_by_k_walks_of_ordered_frames():
    subjects = np.array(list("aaaabbcdddd"))
    sample = Sampler(subjects, Recipe(batch=(3, 3))).draw_sample(np.random.default_rng(1))
    assert [len(set(row)) for row in subjects[sample.indices].reshape(3, 3)] == [1, 1, 1]
    assert len(set(subjects[sample.indices])) == 3
    assert take_consecutive_frames(np.arange(3), 0.5, 5).tolist() == [1, 2, 0, 1, 2]


def test_the_paper_recipe_divides_its_rate_by_ten_at_each_milestone():
    assert [RECIPES["casia-b"].get_learning_rate(step) for step in (0, 9_999, 10_000, 39_999)] == pytest.approx(
        [0.1, 0.1, 0.01, 1e-4]
    )
