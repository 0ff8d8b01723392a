"""Segmentation errors: holes, lost clothing, shadows, background blobs, thick, thin and ragged edges, occlusion."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.data.synthetic.noise import Sampler

# The probability that it has low contrast, and its top and bottom rows: shirt, trousers, neck, shoes and hair.
GARMENTS = ((0.14, 0.16, 0.52), (0.1, 0.52, 0.95), (0.2, 0.06, 0.16), (0.15, 0.94, 1.2), (0.05, -0.2, 0.07))


def _make_gaussian_matrix(size: int, knot_count: int, sigma: Tensor | float, device: torch.device) -> Tensor:
    offsets = torch.arange(size, device=device)[:, None] - torch.linspace(0, size - 1, knot_count, device=device)
    # The floor keeps denormal numbers, which are slow on a CPU, out of the matrix products.
    return torch.exp((-0.5 * (offsets / sigma) ** 2).clamp(min=-20))


class Segmenter:
    """Simulates one site's segmenter on masks of shape (sequence, frame, height, width)."""

    def __init__(self, shape: torch.Size, stature_pixels: int, severity: float, sampler: Sampler) -> None:
        self._shape, self._pixels, self._sampler = shape, stature_pixels, sampler
        self._dtype = torch.bfloat16 if sampler.device.type == "cuda" else torch.float32
        height, width = shape[2:]
        # In statures: rows run from 0 at the crown to 1 at the ground, and columns from the middle.
        self._rows = (torch.arange(height, device=sampler.device) - height / 2) / stature_pixels + 0.5
        self._columns = (torch.arange(width, device=sampler.device) - width / 2) / stature_pixels
        self._is_learned = sampler.draw_flag(0.3, "site")  # a learned segmenter gives smooth outlines and few holes
        difficulty = 0.6 * sampler.draw_uniform(0, 1.2, "site") + 0.6 * sampler.draw_uniform()
        self._severity = severity * difficulty * (1 - 0.8 * self._is_learned)

    def _draw_curve(self, period: float) -> Tensor:
        return self._sampler.draw_curve(self._shape[1], period)

    def _draw_field(self, period: float, cell_size: float) -> Tensor:
        """Return unit-variance noise that is correlated over ``period`` frames and ``cell_size`` statures."""
        device, spacing, matrices = self._sampler.device, cell_size * self._pixels, []
        for size, step, multiple in zip(self._shape[1:], (period, spacing, spacing), (1, 8, 8), strict=True):
            knot_count = multiple * math.ceil((size / step + 1) / multiple)
            matrices.append(F.normalize(_make_gaussian_matrix(size, knot_count, 0.6 * step, device)).to(self._dtype))
        knots = torch.empty(self._shape[0], *(matrix.shape[1] for matrix in matrices), device=device, dtype=self._dtype)
        knots.normal_(generator=self._sampler.generators["sequence"])
        noise = (matrices[0] @ knots.flatten(2)).unflatten(2, knots.shape[2:])
        return (matrices[1] @ noise) @ matrices[2].T

    def _make_band(self, top: Tensor, bottom: Tensor) -> Tensor:
        return (torch.sigmoid((self._rows - top) * 120) * torch.sigmoid((bottom - self._rows) * 120))[:, None]

    def _draw_row_loss(self) -> Tensor:
        """Return (sequence, frame, height): how nearly each row's foreground matches the background."""
        sampler, severity = self._sampler, self._severity
        row_loss, zero = severity.new_zeros(self._shape[:3]), torch.zeros_like(severity)
        stripe = sampler.draw_uniform(0.13, 0.42, "subject")
        garments = [
            (0.22, stripe, stripe + sampler.draw_uniform(0.02, 0.14, "subject")),
            *((probability, zero + top, zero + bottom) for probability, top, bottom in GARMENTS),
        ]
        for probability, top, bottom in garments:  # the same region of a subject, to a degree that varies
            strength = sampler.draw_flag(probability, "subject") * sampler.draw_uniform(0.5, 1.3, "subject")
            strength = (
                3 * strength * sampler.draw_uniform(0.2, 1.4) * severity.sqrt() * (1 + 0.3 * self._draw_curve(10))
            )
            row_loss += strength[..., None] * self._make_band(top, bottom)
        for probability, max_height in ((0.35, 0.1), (0.25, 0.4), (0.15, 0.2)):  # bands of background
            top = sampler.draw_uniform(-0.12, 1)
            strength = sampler.draw_flag(probability * severity) * sampler.draw_uniform(1, 3.5)
            strength = strength * (0.6 + 0.6 * self._draw_curve(8)).clamp(min=0)
            row_loss += strength[..., None] * self._make_band(top, top + sampler.draw_uniform(0.02, max_height))
        return row_loss

    def _make_ragged_ellipse(
        self,
        is_visible: Tensor,
        centre: tuple[Tensor, Tensor],
        radii: tuple[Tensor, Tensor],
        noise: Tensor,
        gain: float,
    ) -> Tensor:
        rows = ((self._rows - centre[1][..., None]) / radii[1][..., None]).square() + 100 * (1 - is_visible)[..., None]
        columns = ((self._columns - centre[0][..., None]) / radii[0][..., None]).square()
        return torch.add(columns.to(self._dtype)[:, :, None], noise, alpha=gain) < (1 - rows).to(self._dtype)[..., None]

    def _add_region_errors(self, masks: Tensor, noise: Tensor) -> Tensor:
        sampler, severity, curve = self._sampler, self._severity, self._draw_curve
        hole_threshold = (4.2 - 1.9 * severity * (1 + 0.25 * curve(8)))[..., None] - self._draw_row_loss()
        hole_noise = self._draw_field(7, 0.135).add_(noise, alpha=0.8 / 0.6)
        masks = masks & (hole_noise < (hole_threshold / 0.6).to(self._dtype)[..., None])

        centre = 0.05 * sampler.draw_normal() + 0.04 * curve(6), sampler.draw_uniform(0.97, 1.01)
        radii = sampler.draw_uniform(0.05, 0.22) * (0.3 * curve(4)).exp(), sampler.draw_uniform(0.01, 0.03)
        masks |= self._make_ragged_ellipse(sampler.draw_flag(0.4 * severity), centre, radii, noise, 0.3)  # a shadow

        centre = 0.1 * sampler.draw_normal() + 0.05 * curve(6), sampler.draw_uniform(-0.02, 1) + 0.03 * curve(6)
        radii = (
            sampler.draw_uniform(0.015, 0.07) * (0.3 * curve(2)).exp(),
            sampler.draw_uniform(0.02, 0.14) * (0.3 * curve(2)).exp(),
        )
        is_visible = sampler.draw_flag(0.6 * severity) * (curve(5) > 0.9)
        return masks.bitwise_or_(self._make_ragged_ellipse(is_visible, centre, radii, noise, 0.5))  # background

    def _add_edge_errors(self, masks: Tensor, noise: Tensor) -> Tensor:
        sampler, severity, curve = self._sampler, self._severity, self._draw_curve
        sigma = (0.25 * sampler.draw_normal("site") + 0.2 * sampler.draw_normal()).exp() * self._pixels
        sigma = sigma * (0.01 + 0.007 * self._is_learned)
        row_blur, column_blur = (
            F.normalize(_make_gaussian_matrix(size, size, value[..., None], sampler.device), 1, 2).to(self._dtype)
            for size, value in zip(self._shape[2:], (sigma, sigma * sampler.draw_uniform(1, 1.4)), strict=True)
        )
        blurred = row_blur[:, None] @ (masks.to(self._dtype).flatten(1, 2) @ column_blur.mT).view(self._shape)

        roughness = 0.03 + 0.1 * severity * sampler.draw_uniform(0.3, 1.2) + 0.04 * self._is_learned
        roughness = (0.75 * roughness * (1 + 0.15 * curve(10))).to(self._dtype)[..., None, None]
        # A low threshold thickens the silhouette, and a high one thins it.
        drift = 0.08 * sampler.draw_normal() + 0.03 * curve(25) + 0.02 * curve(1)
        threshold = (0.46 + 0.1 * sampler.draw_normal("site") + (0.5 + severity) * drift).clamp(0.1, 0.75)
        edge_noise = self._draw_field(0.7, 0.021).sub_(noise.flip(2), alpha=0.87)
        is_near_body = blurred > 0.04
        return (blurred.addcmul_(edge_noise, roughness) > threshold.to(self._dtype)[..., None, None]) & is_near_body

    def _draw_visibility(self, is_occluded: Tensor) -> Tensor:
        """Return False behind a passing post or a low wall, which comes about once in 50 frames."""
        sampler, frame_count = self._sampler, self._shape[1]
        time = torch.arange(frame_count, device=sampler.device) + sampler.draw_uniform(0, 60)
        progress = time % sampler.draw_uniform(40, 70) / sampler.draw_uniform(8, 26)
        is_active = ((progress < 1) & (is_occluded > 0))[..., None]
        is_post = (sampler.draw_flag(0.55) > 0)[..., None]
        post_centre = (2 * sampler.draw_flag(0.5) - 1) * (0.6 * progress - 0.3)
        rows = is_active & (is_post | (self._rows > sampler.draw_uniform(0.55, 0.9)[..., None]))
        offsets = (self._columns - post_centre[..., None]).abs()
        columns = ~is_post | (offsets < sampler.draw_uniform(0.03, 0.18)[..., None])
        return ~rows[..., None] | ~columns[:, :, None]

    def corrupt_masks(self, masks: Tensor, is_occluded: Tensor) -> Tensor:
        noise = self._draw_field(1.6, 0.043)
        masks = self._add_edge_errors(self._add_region_errors(masks, noise), noise)
        return masks.bitwise_and_(self._draw_visibility(is_occluded)).to(self._dtype)
