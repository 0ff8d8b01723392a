"""The population: each subject's body, gait and clothes, and how they vary between takes.

The means are textbook proportions and joint angles. The deviations are our choice.
"""

from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import Tensor

from workbench.core.errors import WorkbenchError
from workbench.core.validation import validate_integer
from workbench.data.synthetic.noise import Sampler

# name: (mean, deviation between subjects, deviation between takes as a fraction of that).
# A name that ends in _log is exponentiated.
BODY = {
    "stature": (1.69, 0.08, 0), "girth_log": (0.05, 0.1, 0.08), "hip_height": (0.508, 0.016, 0.1),
    "thigh_ratio": (0.5, 0.018, 0.1), "head_log": (0, 0.06, 0.15), "head_width": (0.8, 0.045, 0.3),
    "head_depth": (0.84, 0.05, 0.3), "neck_length": (0.013, 0.008, 0.2), "neck_log": (0, 0.1, 0.3),
    "shoulder_width": (0.095, 0.006, 0.2), "shoulder_drop": (0.054, 0.009, 0.2), "arm_length": (0.312, 0.013, 0.15),
    "foot_length": (0.155, 0.009, 0.3), "shoe_log": (0, 0.12, 0.3), "chest_log": (0.02, 0.07, 0.15),
    "belly_log": (-0.02, 0.08, 0.15), "hips_log": (0.03, 0.055, 0.15), "leg_log": (0, 0.07, 0.15),
    "arm_log": (-0.03, 0.1, 0.2), "flatness_log": (0, 0.04, 0.3), "lordosis": (0, 0.007, 0.2),
    "hair_volume": (0.005, 0.004, 0.25), "hair_length": (0.08, 0.04, 0.1), "hair_bun": (0.022, 0.005, 0.1),
    "hair_bun_height": (0.2, 0.35, 0.1),
}  # fmt: skip
GAIT = {
    "cadence_log": (-0.075, 0.065, 0.25), "stride_log": (0, 0.09, 0.25), "hip_offset": (8, 2.2, 0.2),
    "hip_harmonic": (0.17, 0.04, 0.2), "knee_swing": (48, 6, 0.2), "knee_stance": (12, 4.5, 0.25),
    "knee_rest": (5, 2.5, 0.2), "knee_phase": (0.72, 0.015, 0.25), "knee_duration": (0.115, 0.008, 0.25),
    "push_off": (54, 9, 0.25), "heel_strike": (20, 5, 0.25), "leg_asymmetry": (0, 0.04, 0.3),
    "step_width": (0.029, 0.009, 0.3), "knee_spread": (0, 0.007, 0.2), "toe_out": (8, 6.5, 0.2),
    "circumduction": (0.003, 0.005, 0.3), "sway_log": (0, 0.35, 0.35), "bounce": (0.75, 0.15, 0.25),
    "pelvis_twist_log": (0, 0.35, 0.25), "chest_twist_log": (0, 0.45, 0.25), "trunk_roll": (0.8, 0.7, 0.3),
    "shoulder_roll": (0, 1.3, 0.3), "shoulder_tilt": (0, 1.6, 0.25), "lean": (-0.5, 2.5, 0.25),
    "lean_swing": (0.8, 0.4, 0.3), "stoop": (0.008, 0.009, 0.2), "head_forward": (0.022, 0.011, 0.3),
    "head_pitch": (3, 7, 0.7), "head_tilt": (0, 0.004, 0.6), "tilt": (0, 1.0, 0.4),
    "arm_swing_log": (0, 0.36, 0.33), "arm_asymmetry": (0, 0.2, 0.35), "arm_offset": (-5, 3.8, 0.25),
    "arm_phase": (0, 0.025, 0.3), "arm_spread": (8.5, 2.4, 0.25), "forearm_spread": (0, 3, 0.3),
    "arm_flare": (0, 1.5, 0.3), "arm_crossing": (0.1, 0.2, 0.25), "elbow": (14, 5.5, 0.35),
    "elbow_swing_log": (0, 0.36, 0.3), "elbow_phase": (0.4, 0.25, 0.3),
}  # fmt: skip
OUTFIT = {
    "top_log": (-0.2, 0.55, 0.15), "hem": (0.005, 0.035, 0.12), "hem_flare": (0, 0.005, 0.3),
    "sleeve_log": (0, 0.4, 0.2), "cuff_log": (-0.3, 0.6, 0.2), "trousers_log": (-0.1, 0.38, 0.15),
    "trouser_cuff_log": (-0.15, 0.38, 0.15), "collar": (0.008, 0.007, 0.25), "hood": (0, 0.012, 0.2),
    "skirt_length": (0.3, 0.1, 0.05), "skirt_flare": (0.05, 0.04, 0.2), "skirt_push": (0.75, 0.12, 0.2),
}  # fmt: skip
DETAIL_COUNT = 40  # small deviations of single radii and joint-angle harmonics
TARGET_COUNT = len(BODY) + len(GAIT) + len(OUTFIT) + 2
SITE_SUBJECT_COUNT = 16
Body = SimpleNamespace  # each attribute is a parameter of shape (sequence, 1)


@dataclass(frozen=True)
class Population:
    """A distribution of synthetic walkers. ``wb.train`` renders new subjects from it for every batch.

    Parameters
    ----------
    site_deviation
        Deviation of the mean parameters of a site's 16 subjects, relative to the deviation between subjects. A site
        also shares a camera and a segmenter.
    take_deviation
        Multiplies every deviation between the takes of one subject.
    outfit_change, coat, bag
        Probabilities that a take has an entirely different outfit, a coat over the usual one, or a bag.
    long_clothes
        Multiplies the probability of a skirt or robe.
    wild
        Probability that a sequence turns, pauses and is occluded.
    elevated
        Probability of a camera 9 to 30 degrees above the subject.
    severity
        Multiplies the segmentation errors.
    warp
        Multiplies a random distortion of each sequence, which stands in for the error of the body model.
    stature_pixels
        The height of a subject in the rendered image, before alignment.

    Examples
    --------
    >>> wb.data.Population(coat=0.5).coat
    0.5
    """

    site_deviation: float = 0.6
    take_deviation: float = 1.0
    outfit_change: float = 0.1
    coat: float = 0.15
    bag: float = 0.14
    long_clothes: float = 1.0
    wild: float = 0.25
    elevated: float = 0.15
    severity: float = 1.0
    warp: float = 1.0
    stature_pixels: int = 104

    def __post_init__(self) -> None:
        validate_integer("stature_pixels", self.stature_pixels, 16, 512)
        for name, value in vars(self).items():
            maximum = 1 if name in ("outfit_change", "coat", "bag", "wild", "elevated") else 512
            if not isinstance(value, int | float) or not 0 <= value <= maximum:
                raise WorkbenchError(f"{name}={value!r} is out of range. Use a number from 0 to {maximum}.")


def _sample_tables(sampler: Sampler, population: Population, is_changed: Tensor) -> tuple[Body, list[Tensor]]:
    body, standardized = Body(), []
    # Another outfit means another day, on which the gait differs more.
    take_scale = population.take_deviation * sampler.draw_uniform(0.6, 1.4, "take") * (1 + 0.5 * is_changed)
    for table in (BODY, GAIT, OUTFIT):
        subject = sampler.draw_normal("subject", len(table))
        if table is OUTFIT:
            subject = torch.lerp(subject, sampler.draw_normal("take", len(table)), is_changed)
        standardized.append(population.site_deviation * sampler.draw_normal("site", len(table)) + subject)
        takes = take_scale * sampler.draw_normal("take", len(table))
        columns = zip(table.items(), standardized[-1].split(1, 1), takes.split(1, 1), strict=True)
        for (name, (mean, deviation, take_ratio)), subject_value, take_value in columns:
            value = torch.add(subject_value, take_value, alpha=take_ratio) * deviation + mean
            setattr(body, name.removesuffix("_log"), value.exp() if name.endswith("_log") else value)
    pace = 0.022 * take_scale * sampler.draw_normal("take")
    body.cadence = body.cadence * (0.7 * pace).exp() * (1.69 / body.stature) ** 0.5
    body.stride, body.arm_swing = body.stride * pace.exp(), body.arm_swing * (3 * pace).exp()
    body.details = (
        population.site_deviation * sampler.draw_normal("site", DETAIL_COUNT)
        + sampler.draw_normal("subject", DETAIL_COUNT)
        + 0.5 * take_scale * sampler.draw_normal("take", DETAIL_COUNT)
    )
    return body, standardized


def _sample_clothes(body: Body, sampler: Sampler, population: Population, is_changed: Tensor) -> None:
    skirt_rate = population.long_clothes * (0.02 + 0.25 * body.is_female) * sampler.draw_uniform(0, 1.6, "site") ** 2
    is_robed_site = sampler.draw_flag(0.05 * population.long_clothes, "site")
    has_skirt = sampler.draw_flag(skirt_rate + 0.6 * is_robed_site, "subject")
    other_skirt = sampler.draw_flag(0.06 * population.long_clothes, "take")
    body.has_skirt = torch.lerp(has_skirt, other_skirt, is_changed * sampler.draw_flag(0.5, "take"))
    body.skirt_length = body.skirt_length + 0.12 * is_robed_site
    body.has_scarf = sampler.draw_flag(0.02 + 0.35 * body.has_skirt, "subject")
    body.has_shorts = sampler.draw_flag(0.08, "subject")

    has_other_coat = sampler.draw_flag(population.coat + 0.25 * is_changed, "take")
    has_coat = torch.maximum(sampler.draw_flag(0.08, "subject") * (1 - is_changed), has_other_coat)
    length, bulk, collar = (
        has_coat * torch.lerp(sampler.draw_uniform(scope="subject"), sampler.draw_uniform(scope="take"), has_other_coat)
        for _ in range(3)
    )
    body.hem = body.hem + 0.02 * has_coat + 0.26 * length**1.6
    body.top = body.top + 0.3 * has_coat + 1.4 * bulk**1.3
    body.hem_flare = body.hem_flare + 0.008 * length * bulk
    body.collar, body.hood = body.collar + 0.012 * collar, body.hood + 0.025 * collar**3

    has_other_bag = sampler.draw_flag(population.bag, "take")
    has_bag = torch.maximum(sampler.draw_flag(0.2 * population.bag, "subject"), has_other_bag)
    bag_type, size, side, body.bag_offset, body.bag_drop = (
        torch.lerp(sampler.draw_uniform(scope="subject"), sampler.draw_uniform(scope="take"), has_other_bag)
        for _ in range(5)
    )
    bag_index = (bag_type > 0.3).float() + (bag_type > 0.75).float()  # on the back, on a shoulder, in a hand
    body.bag_sizes = [has_bag * (bag_index == index) * (0.7 + 0.65 * size) for index in range(3)]
    body.bag_side = torch.where(side > 0.5, 1.0, -1.0)
    holds_strap = (body.bag_sizes[1] > 0) * sampler.draw_flag(0.4, "take")
    body.is_arm_bent = {
        side: (
            sampler.draw_flag(0.025, "subject")
            + sampler.draw_flag(0.012, "take")
            + holds_strap * (body.bag_side == side)
        ).clamp(max=1)
        for side in (1, -1)
    }


def sample_bodies(sampler: Sampler, population: Population) -> tuple[Body, Tensor]:
    """Return each sequence's parameters, and its subject's standardized ones as (sequence, TARGET_COUNT) targets."""
    is_changed = sampler.draw_flag(population.outfit_change, "take")
    body, standardized = _sample_tables(sampler, population, is_changed)
    body.is_female = is_female = sampler.draw_flag(sampler.draw_uniform(0.1, 0.8, "site"), "subject")
    body.shoulder_width = (body.shoulder_width + 0.003 - 0.007 * is_female) * body.girth**0.4
    body.hips = body.hips + 0.07 * (is_female - 0.4)
    body.belly = body.belly * body.girth**0.4 - 0.06 * (is_female - 0.4)
    body.head = 0.069 * (1.7 / body.stature) ** 0.7 * body.head
    body.hair_volume = (body.hair_volume + 0.004 * is_female).clamp(min=-0.001)
    body.hair_length = body.hair_length.clamp(min=0.02) * sampler.draw_flag(0.03 + 0.55 * is_female, "subject")
    body.hair_bun = body.hair_bun * sampler.draw_flag(0.25 * is_female, "subject")
    _sample_clothes(body, sampler, population, is_changed)
    return body, torch.cat([*standardized, 15 * body.hair_length - 0.4, 3 * body.has_skirt - 0.3], dim=1)
