"""The whole pipeline, from a population to aligned clips."""

import torch
from torch import Tensor

from workbench.data.synthetic.corruptions import Segmenter
from workbench.data.synthetic.kinematics import Skeleton
from workbench.data.synthetic.noise import SCOPES, Sampler
from workbench.data.synthetic.parameters import SITE_SUBJECT_COUNT, Population, sample_bodies
from workbench.data.synthetic.rendering import Camera, align_clips, project_skeleton, rasterize_hulls

# Raise this when a seed gives different subjects, so that cached stores and runs are not mistaken for current ones.
GENERATOR_VERSION = 2


def draw_camera(sampler: Sampler, population: Population) -> Camera:
    is_elevated = sampler.draw_flag(population.elevated)
    elevation = torch.lerp(sampler.draw_uniform(-2, 9), sampler.draw_uniform(9, 30), is_elevated)
    return Camera(sampler.draw_uniform(0, 360), elevation, sampler.draw_uniform(4.5, 15))


@torch.no_grad()
def render_clips(sampler: Sampler, population: Population, camera: Camera, frame_count: int) -> tuple[Tensor, Tensor]:
    """Return clips (sequence, frame, 64, 64) in 0 to 1, and the standardized parameters of their subjects."""
    body, targets = sample_bodies(sampler, population)

    def draw_curve(period: float) -> Tensor:
        return sampler.draw_curve(frame_count, period)

    is_wild = sampler.draw_flag(population.wild)
    heading = 1.5 * draw_curve(25) + is_wild * (1.3 * draw_curve(30)).cumsum(1)
    time = (torch.arange(frame_count, device=sampler.device) + sampler.draw_uniform(0, 130)) % 130
    walking_fraction = (((time - 65).abs() - sampler.draw_uniform(1, 12)) / 8).clamp(0, 1)  # one pause in 130 frames
    effort = (1 + 0.025 * draw_curve(14)) * (1 - is_wild * (1 - walking_fraction))
    frame_rate = 26 * (0.08 * sampler.draw_normal("site")).exp()
    strides = body.cadence / frame_rate * effort.sqrt() * (1 + 0.012 * draw_curve(14))
    skeleton = Skeleton(body, sampler.draw_uniform() + strides.cumsum(1), effort, sampler)

    pixels, speed = population.stature_pixels, 0.94 * body.stature * body.stride * strides
    ellipses = project_skeleton(skeleton, camera, (heading, speed), body.stature, pixels, sampler)
    masks = rasterize_hulls(ellipses, pixels).unflatten(0, (-1, frame_count))
    masks = Segmenter(masks.shape, pixels, population.severity, sampler).corrupt_masks(masks, is_wild)
    return align_clips(masks, population.warp, sampler), targets


def render_batch(
    population: Population, batch_shape: tuple[int, int], frame_count: int, seed: list[int], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Render new subjects. ``batch_shape`` is the number of subjects, and of consecutive sequences of each."""
    subject_count, take_count = batch_shape
    group_sizes = dict(zip(SCOPES, (SITE_SUBJECT_COUNT * take_count, take_count, 1, 1), strict=True))
    sampler = Sampler(subject_count * take_count, group_sizes, dict.fromkeys(SCOPES, seed), device)
    return render_clips(sampler, population, draw_camera(sampler, population), frame_count)
