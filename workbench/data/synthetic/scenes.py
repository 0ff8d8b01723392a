"""Recording plans. A scene turns one subject into labelled sequences."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.data.synthetic.generator import draw_camera, render_clips
from workbench.data.synthetic.noise import SCOPES, Sampler
from workbench.data.synthetic.parameters import SITE_SUBJECT_COUNT, Population
from workbench.data.synthetic.rendering import Camera

VIEW_STEP = 18
STUDIO_VIEWS = tuple(range(0, 181, VIEW_STEP))
STUDIO = Population(
    site_deviation=0, outfit_change=0, long_clothes=0.3, wild=0, severity=0.3, warp=0.3, stature_pixels=72
)


@dataclass(frozen=True)
class Scene:
    protocol: str
    population: Population
    takes: tuple[str, ...]  # "condition-take"; without a condition, the population decides on a coat or bag
    frame_counts: tuple[int, int]
    views: tuple[int, ...] = ()  # the studio's cameras, which all film each take; otherwise one random camera


def _name_takes(**counts: int) -> tuple[str, ...]:
    return tuple(f"{condition}-{take:02d}" for condition, count in counts.items() for take in range(1, count + 1))


SCENES = {
    "studio": Scene("casia-b", STUDIO, _name_takes(nm=6, bg=2, cl=2), (60, 60), STUDIO_VIEWS),
    "short-studio": Scene("casia-b", STUDIO, ("nm-01", "nm-05", "bg-01", "cl-01"), (30, 30), STUDIO_VIEWS),
    "wild": Scene(
        "general",
        Population(outfit_change=0.5, coat=0.3, bag=0.3, take_deviation=1.3, wild=1, stature_pixels=72),
        ("-01", "-02", "-03", "-04"),
        (90, 190),
    ),
    "varied": Scene(
        "general", Population(outfit_change=0, wild=0.08), (*_name_takes(nm=6), "bg-07", "cl-08"), (32, 32)
    ),
}


def render_subject(scene: Scene, seed: int, subject_index: int) -> Iterator[tuple[dict[str, str], NDArray[np.uint8]]]:
    """Yield the labels and frames of each sequence. They do not depend on the size of the data set."""
    sequence_count = len(scene.views) or 1
    site_index = 0 if scene.views else subject_index // SITE_SUBJECT_COUNT
    for take_index, name in enumerate(scene.takes):
        take_seed = [seed, subject_index, take_index]
        seeds = dict(zip(SCOPES, ([seed, site_index], [seed, subject_index], take_seed, take_seed), strict=True))
        group_sizes = dict.fromkeys(SCOPES, sequence_count) | {"sequence": 1}
        sampler = Sampler(sequence_count, group_sizes, seeds, torch.device("cpu"))  # type: ignore[arg-type]
        condition, take = name.split("-")
        population = scene.population
        if condition:
            population = replace(population, bag=float(condition == "bg"), coat=float(condition == "cl"))
        camera = draw_camera(sampler, population)
        if scene.views:
            azimuth = torch.tensor(scene.views, dtype=torch.float32)[:, None]
            camera = Camera(azimuth, torch.full_like(azimuth, 6), torch.full_like(azimuth, 7))
        frame_count = int(np.random.default_rng(take_seed).integers(*scene.frame_counts, endpoint=True))
        clips = render_clips(sampler, population, camera, frame_count)[0].mul_(255).round_().byte().numpy()
        for clip, degrees in zip(clips, camera.azimuth[:, 0].tolist(), strict=True):
            if condition:
                labels = {"condition": condition, "view": f"{round(degrees / VIEW_STEP) * VIEW_STEP % 360:03d}"}
            else:
                labels = {"role": "probe" if take_index else "gallery"}
            is_visible = clip.any((1, 2))  # a post can hide the whole subject
            yield labels | {"take": take}, clip[is_visible] if is_visible.any() else clip
