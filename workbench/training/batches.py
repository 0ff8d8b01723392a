"""Sources of training batches, stored or generated. A batch depends only on the seed and the step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from joblib.externals.loky.backend import get_context
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from workbench.core.distributed import get_rank_and_world_size
from workbench.data.synthetic.generator import render_batch
from workbench.data.synthetic.parameters import TARGET_COUNT, Population
from workbench.models.layers import scale_to_unit_range
from workbench.training.recipes import Recipe
from workbench.training.samplers import Sampler, take_consecutive_frames
from workbench.training.transforms import draw_grids, resample_clips

WORKER_COUNT = 4
MIN_STEPS_FOR_WORKERS = 1000  # a worker takes seconds to start
GPU_RENDER_FRAMES = 32_000  # rendering several batches at once hides the cost of launching its many small kernels


class Batch(NamedTuple):
    inputs: Tensor  # this process's shard
    classes: Tensor  # of the whole batch, as are the targets
    seed: int
    targets: Tensor | None = None


class BatchSource(Protocol):
    @property
    def class_count(self) -> int: ...
    @property
    def target_count(self) -> int: ...
    def iter_batches(self, first_step: int, device: torch.device) -> Iterator[Batch]: ...


class StoredBatches(Dataset[dict[str, Any]]):
    """Augmented runs of consecutive frames from ``sequences``, which hold either frames or their features."""

    target_count = 0

    def __init__(self, sequences: Any, subjects: Sequence[str] | NDArray[np.str_], recipe: Recipe, seed: int) -> None:
        self._sequences, self._recipe, self._seed = sequences, recipe, seed
        self._sampler = Sampler(subjects, recipe)
        self._rank, self._world_size = get_rank_and_world_size()
        self.class_count = self._sampler.class_count

    def __getitem__(self, step: int) -> dict[str, Any]:
        rng = np.random.default_rng([self._seed, step])
        sample, grids = self._sampler.draw_sample(rng), draw_grids(self._recipe, rng)
        shard = np.array_split(np.arange(len(sample.classes)), self._world_size)[self._rank]
        clips = [
            take_consecutive_frames(self._sequences[sample.indices[row]], sample.starts[row], sample.frame_count)
            for row in shard
        ]
        arrays = {"inputs": np.stack(clips), "classes": sample.classes, "seed": int(rng.integers(1 << 62))}
        return arrays if grids is None else arrays | {"grids": grids[shard]}

    def iter_batches(self, first_step: int, device: torch.device) -> Iterator[Batch]:
        steps, is_cuda = range(first_step, self._recipe.steps), device.type == "cuda"
        workers: dict[str, Any] = {}
        if is_cuda and len(steps) >= MIN_STEPS_FOR_WORKERS:
            # loky's workers do not import the user's script again, so it needs no __main__ guard.
            workers = {"num_workers": WORKER_COUNT, "multiprocessing_context": get_context("loky")}
        for item in DataLoader(self, None, sampler=steps, pin_memory=is_cuda, generator=torch.Generator(), **workers):
            seed = item.pop("seed")
            tensors = {name: tensor.to(device, non_blocking=is_cuda) for name, tensor in item.items()}
            inputs = resample_clips(scale_to_unit_range(tensors["inputs"]), tensors.get("grids"))
            yield Batch(inputs, tensors["classes"], seed)


@dataclass(frozen=True)
class GeneratedBatches:
    """New synthetic subjects for every batch, rendered on the training device. They need no augmentation."""

    population: Population
    recipe: Recipe
    seed: int
    class_count = 0  # no subject returns, so there is nothing to classify
    target_count = TARGET_COUNT

    def iter_batches(self, first_step: int, device: torch.device) -> Iterator[Batch]:
        (subject_count, take_count), (rank, world_size) = self.recipe.batch, get_rank_and_world_size()
        batch_frames = subject_count * take_count * self.recipe.frames[1]
        batch_count = max(GPU_RENDER_FRAMES // batch_frames, 1) if device.type == "cuda" else 1
        classes = torch.arange(subject_count, device=device).repeat_interleave(take_count)
        for start in range(first_step - first_step % batch_count, self.recipe.steps, batch_count):
            rng = np.random.default_rng([self.seed, start])
            frame_count = int(rng.integers(*self.recipe.frames, endpoint=True))
            shape, seed = (batch_count * subject_count, take_count), int(rng.integers(1 << 62))
            clips, targets = render_batch(self.population, shape, frame_count, [seed], device)
            steps = range(start, self.recipe.steps)
            for step, inputs, step_targets in zip(
                steps, clips.chunk(batch_count), targets.chunk(batch_count), strict=False
            ):
                if step >= first_step:
                    yield Batch(inputs.chunk(world_size)[rank].clone(), classes, seed + step, step_targets)
