"""Augmentation: one draw for each sequence, the same in all its frames, applied as a single resampling."""

from typing import Any

import cv2
import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from workbench.data.alignment import CUT, SIZE
from workbench.training.recipes import Recipe

Grid = NDArray[np.float32]  # (height, width, xy): where each pixel is read from, in -1 to 1
MAX_ROTATION_DEGREES = 10
OUTSIDE = 2.0  # reads as zero
_AXIS = ((np.arange(SIZE) + 0.5) * 2 / SIZE - 1).astype(np.float32)


def _draw_curve(rng: np.random.Generator, knots: int) -> NDArray[Any]:
    return np.interp(_AXIS, np.linspace(-1, 1, knots), rng.normal(size=knots))


def _draw_proportions(rng: np.random.Generator, amount: float) -> Grid:
    """Other proportions: rows stretched and squeezed, and the body widened or narrowed along its height."""
    spacing = np.exp(0.16 * amount * _draw_curve(rng, 5))
    rows = (np.cumsum(spacing) - spacing / 2) / spacing.sum() * 2 - 1
    widths = np.exp(amount * (0.1 * rng.normal() + 0.08 * _draw_curve(rng, 6)))
    return np.stack(np.broadcast_arrays(_AXIS * widths[:, None], rows[:, None]), axis=-1).astype(np.float32)


def _transform_grid(grid: Grid, recipe: Recipe, rng: np.random.Generator) -> Grid:
    flip, rotate, perspective, erase = rng.random(4) < [recipe.flip, recipe.rotate, recipe.perspective, recipe.erase]
    matrix = np.diag([-1.0 if flip else 1.0, 1, 1])
    if rotate:
        matrix[:2] = (
            cv2.getRotationMatrix2D((0, 0), rng.uniform(-MAX_ROTATION_DEGREES, MAX_ROTATION_DEGREES), 1) @ matrix
        )
    if perspective:
        corners = np.array([[-1, -1], [-1, 1], [1, 1], [1, -1]], np.float32)
        inset = corners * np.stack([1 - rng.uniform(0, 2 * CUT / SIZE, 4), np.ones(4)], axis=1)
        matrix = cv2.getPerspectiveTransform(corners, inset.astype(np.float32)) @ matrix
    transformed = np.asarray(cv2.perspectiveTransform(grid, matrix), np.float32)
    if erase:
        area, aspect = rng.uniform(0.02, 0.1) * SIZE * SIZE, np.exp(rng.uniform(-1.2, 1.2))
        height, width = int((area * aspect) ** 0.5), int((area / aspect) ** 0.5)
        top, left = rng.integers(SIZE - height), rng.integers(CUT, SIZE - CUT - width)
        transformed[top : top + height, left : left + width] = OUTSIDE
    return transformed


def draw_grids(recipe: Recipe, rng: np.random.Generator) -> Grid | None:
    """A grid for each sequence of a batch, or None where the recipe has no augmentation."""
    if not (recipe.flip or recipe.rotate or recipe.perspective or recipe.erase or recipe.reshape):
        return None
    subject_count, take_count = recipe.batch
    bodies = [_draw_proportions(rng, recipe.reshape) for _ in range(subject_count)]
    return np.stack([_transform_grid(body, recipe, rng) for body in bodies for _ in range(take_count)])


def resample_clips(clips: Tensor, grids: Tensor | None) -> Tensor:
    return clips if grids is None else F.grid_sample(clips, grids, align_corners=False)
