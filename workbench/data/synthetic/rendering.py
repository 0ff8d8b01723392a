"""A camera that follows the subject: project the ellipsoids, rasterize their hulls, and align the frames."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.data.alignment import SIZE
from workbench.data.synthetic.kinematics import Skeleton
from workbench.data.synthetic.noise import Sampler

MAX_SEGMENT_HEIGHT = 0.46  # in statures: only this many rows are rasterized for a segment
OUTSIDE = 1e4


class Camera(NamedTuple):
    """Each field is (sequence, 1), and holds at the middle frame."""

    azimuth: Tensor  # degrees: 0 sees the subject's front, and 90 the left side
    elevation: Tensor  # degrees above the middle of the body
    distance: Tensor  # metres


def get_image_size(stature_pixels: int) -> tuple[int, int]:
    return 8 * round(1.22 * stature_pixels / 8), 8 * round(0.85 * stature_pixels / 8)


def project_skeleton(
    skeleton: Skeleton, camera: Camera, path: tuple[Tensor, Tensor], stature: Tensor, pixels: int, sampler: Sampler
) -> Tensor:
    """Return ellipses (5, end, sequence x frame, segment): centre x and y, then the shape matrix's xx, xy and yy.

    ``path`` is each frame's heading in degrees and speed in metres a frame.
    """
    heading, speed, azimuth = torch.deg2rad(path[0]), path[1], torch.deg2rad(camera.azimuth)
    position = (speed[..., None] * torch.stack([heading.cos(), heading.sin()], -1)).cumsum(1)
    offset = camera.distance[..., None] * torch.stack([azimuth.cos(), azimuth.sin()], -1)
    offset = offset - (position - position.mean(1, keepdim=True))
    ground_distance = offset.norm(dim=-1).clamp(min=2.5)
    yaw = torch.atan2(offset[..., 1], offset[..., 0]) - heading
    pitch = torch.atan2(camera.distance * torch.deg2rad(camera.elevation).tan(), ground_distance)
    roll = torch.deg2rad(0.9 * sampler.draw_normal() + 0.6 * sampler.draw_curve(heading.shape[1], 60))[..., None]
    aspect = (0.02 + 0.06 * sampler.draw_normal("site") + 0.012 * sampler.draw_normal()).exp()[..., None]

    towards = torch.stack([yaw.cos() * pitch.cos(), yaw.sin() * pitch.cos(), pitch.sin()], -1)
    right = torch.stack([-yaw.sin(), yaw.cos(), torch.zeros_like(yaw)], -1)
    down = torch.linalg.cross(right, towards)
    x_axis, y_axis = aspect * (roll.cos() * right + roll.sin() * down), roll.cos() * down - roll.sin() * right
    axes = torch.stack([x_axis, y_axis, towards], dim=2)
    # The camera looks at half the stature.
    x, y, nearness = (axes @ skeleton.centres.flatten(2, 3).mT - 0.5 * axes[..., 2:]).unbind(2)
    depth = (ground_distance / pitch.cos() / stature)[..., None]
    scale = pixels * depth / (depth - nearness)
    products = torch.stack([x_axis * x_axis, x_axis * y_axis, y_axis * y_axis], dim=2)
    # Most segmenters swell a silhouette by up to a pixel.
    margin = sampler.draw_uniform(-0.001, 0.008, "site") + 0.0012 * sampler.draw_normal()
    radii = (skeleton.radii.flatten(2, 3) + margin[..., None, None]).clamp(min=1e-3)
    shapes = products @ radii.square().mT * scale.square()[:, :, None]
    height, width = get_image_size(pixels)
    ellipses = torch.stack([scale * x + width / 2, scale * y + height / 2, *shapes.unbind(2)])
    return ellipses.flatten(1, 2).unflatten(-1, (-1, 2)).movedim(-1, 1).contiguous()


def _compute_tangents(ellipses: Tensor) -> tuple[Tensor, Tensor]:
    """Return x and y, each (tangent, end, ...), of the points where a pair's two outer tangents touch it."""
    x, y, xx, xy, yy = ellipses

    def compute_support(nx: Tensor, ny: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sx, sy = xx * nx + xy * ny, xy * nx + yy * ny
        extent = (sx * nx + sy * ny).clamp(min=1e-6).sqrt()
        return x + sx / extent, y + sy / extent, extent

    dx, dy = x[1] - x[0], y[1] - y[0] + 1e-4
    length = torch.hypot(dx, dy)
    ux, uy = dx / length, dy / length
    extents = compute_support(-uy, ux)[2]
    taper = ((extents[0] - extents[1]) / length).clamp(-0.9, 0.9)
    normal = (1 - taper.square()).sqrt()
    normal = torch.stack([normal, -normal])[:, None]
    return compute_support(taper * ux - normal * uy, taper * uy + normal * ux)[:2]


def rasterize_hulls(ellipses: Tensor, stature_pixels: int) -> Tensor:
    """Return the union of the hulls of the ellipse pairs, as a boolean mask (frame, height, width)."""
    (height, width), row_count = get_image_size(stature_pixels), round(MAX_SEGMENT_HEIGHT * stature_pixels)
    ellipses = ellipses[..., None]
    x, y, xx, xy, yy = ellipses
    first_row = (y - yy.sqrt()).amin(0).floor().clamp(0, height - row_count)
    rows = first_row + torch.arange(row_count, device=ellipses.device)

    # A row's span runs between its outermost crossings of the two ellipses and the two tangents.
    dy = rows - (y - 0.5)
    variance = xx - xy * xy / yy
    squared_width = torch.addcmul(variance, dy.square(), variance / yy, value=-1)
    # The square root of a negative number is slow on a CPU, so missed rows get a large negative width instead.
    half_width = squared_width.clamp(min=1e-12).sqrt_().add_(squared_width.sign_().clamp_(max=0), alpha=OUTSIDE)
    middle = torch.addcmul(x, dy, xy / yy)
    tangent_x, tangent_y = _compute_tangents(ellipses)
    fraction = (rows - (tangent_y[:, 0] - 0.5)).div_(tangent_y[:, 1] - tangent_y[:, 0] + 1e-5)
    crossing = torch.addcmul(tangent_x[:, 0], fraction, tangent_x[:, 1] - tangent_x[:, 0])
    is_missed = fraction.floor_().abs_().clamp_(max=1)
    crossing.clamp_(-width, 2 * width)
    lefts = torch.minimum(middle - half_width, crossing.add(is_missed, alpha=OUTSIDE))
    rights = torch.maximum(middle.add_(half_width), crossing.sub_(is_missed, alpha=OUTSIDE))
    start = torch.minimum(*lefts).round_().clamp_(0, width)
    stop = torch.maximum(torch.maximum(*rights).round_().clamp_(max=width), start)

    # Add 1 where a span starts and -1 where it stops. The running sum counts the spans that cover each pixel.
    edges = torch.zeros(len(rows), height * (width + 1), dtype=torch.int32, device=ellipses.device)
    for columns, step in ((start, 1), (stop, -1)):
        indices = columns.add_(rows, alpha=width + 1).long().flatten(1)
        edges.scatter_add_(1, indices, edges.new_full((1, 1), step).expand_as(indices))
    return edges.cumsum_(1).view(-1, height, width + 1)[..., :width] > 0


def align_clips(clips: Tensor, warp: float, sampler: Sampler) -> Tensor:
    """Scale each frame to 64 rows and centre it on its median column, as ``data.alignment`` does, with a small warp."""
    sequence_count, frame_count, height, width = clips.shape
    is_occupied, mass = (clips.amax(3) > 0).float(), clips.sum(2, dtype=torch.float32).cumsum(-1)
    top, bottom = is_occupied.argmax(-1), height - is_occupied.flip(-1).argmax(-1)
    subpixel = (0.5 + 0.25 * sampler.draw_normal("sequence", frame_count)).clamp(0, 1)
    centre = (mass <= mass[..., -1:] / 2).sum(-1) + subpixel
    scale = ((bottom - top) / SIZE).clamp(min=0.3)[..., None]

    spacing = (0.02 * warp * sampler.draw_curve(SIZE, 16)).exp()
    rows = (spacing.cumsum(1) - spacing / 2) / spacing.mean(1, keepdim=True)
    widths = (0.02 * warp * sampler.draw_curve(SIZE, 10)).exp()[..., None]
    shifts = 0.15 * warp * sampler.draw_curve(SIZE, 16)[..., None]
    columns = (torch.arange(SIZE, device=clips.device) - SIZE / 2) * widths + shifts
    y = (top[..., None] + scale * rows[:, None]) * (2 / height) - 1
    x = torch.addcmul(centre[..., None, None] * (2 / width) - 1, scale[..., None] * (2 / width), columns[:, None])
    grid = torch.stack([x, y[..., None].expand_as(x)], -1).flatten(0, 1)
    aligned = F.grid_sample(clips.flatten(0, 1)[:, None].float(), grid, align_corners=False)
    return aligned.view(sequence_count, frame_count, SIZE, SIZE)
