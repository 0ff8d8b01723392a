import numpy as np
import torch
from scipy.spatial import Delaunay

import workbench as wb
from workbench.data.synthetic.generator import render_batch
from workbench.data.synthetic.rendering import get_image_size, rasterize_hulls

CPU = torch.device("cpu")


def test_the_rasterizer_agrees_with_a_convex_hull():
    ellipses = torch.tensor([[40.0, 50.0], [30.0, 58.0], [36.0, 16.0], [8.0, -3.0], [25.0, 12.0]])
    angles = np.linspace(0, 2 * np.pi, 200)
    outlines = [
        (np.linalg.cholesky([[xx, xy], [xy, yy]]) @ [np.cos(angles), np.sin(angles)]).T + np.array([x, y])
        for x, y, xx, xy, yy in ellipses.T.tolist()
    ]
    pixel_centres = np.indices(get_image_size(104))[::-1].transpose(1, 2, 0) + 0.5
    expected = Delaunay(np.concatenate(outlines)).find_simplex(pixel_centres) >= 0
    actual = rasterize_hulls(ellipses[..., None, None], 104)[0].numpy()
    assert (actual & expected).sum() / (actual | expected).sum() > 0.98


def test_a_batch_depends_only_on_its_seed_and_is_aligned():
    state = torch.get_rng_state()
    first, second, other = (render_batch(wb.data.Population(wild=0), (4, 2), 5, [seed], CPU) for seed in (1, 1, 2))
    assert first[0].equal(second[0]) and not first[0].equal(other[0]) and torch.get_rng_state().equal(state)
    clips = first[0]
    assert clips.shape == (8, 5, 64, 64) and clips.min() >= 0 and clips.max() <= 1 + 1e-6
    assert clips[:, :, 0].amax(-1).min() > 0 and clips[:, :, -1].amax(-1).min() > 0
    assert (clips[..., :32].sum((2, 3)) / clips.sum((2, 3)) - 0.5).abs().max() < 0.08


def test_takes_share_their_subjects_parameters_and_sites_share_a_mean():
    population = wb.data.Population(outfit_change=0, site_deviation=3, stature_pixels=24)
    targets = render_batch(population, (32, 2), 2, [0], CPU)[1][:, :-2].view(2, 16, 2, -1)
    assert targets[:, :, 0].equal(targets[:, :, 1])
    assert 0.85 < targets[:, :, 0].std(1).mean() < 1.1 < targets.mean((1, 2)).std(0).mean()


def test_coats_and_bags_enlarge_the_same_subjects(demo):
    areas = {
        name: np.mean([clip.mean() for clip in demo.sel(condition=name, view="090")]) for name in ("nm", "bg", "cl")
    }
    assert areas["bg"] > 1.03 * areas["nm"] and areas["cl"] > 1.05 * areas["nm"]
