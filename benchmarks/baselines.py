"""The plain ways of doing the same work, written after OpenGait's description. OpenGait itself needs CUDA."""

import pickle
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.measure import DEVICE
from workbench.data import Walks
from workbench.models.network import encode
from workbench.training import Recipe
from workbench.training.batches import Batch
from workbench.training.losses import Objective


def _usual_precision() -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.float16, enabled=DEVICE.type == "cuda")


def in_default_layout(network: nn.Module) -> nn.Module:
    """Our networks hand their first convolution a channels-last tensor. Eager code does not."""

    def plain(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0] if inputs[0].shape[1] > 1 else inputs[0].reshape(-1).view(inputs[0].shape)

    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d):
            module.register_forward_pre_hook(plain)
    return network.to(DEVICE)


@torch.no_grad()
def embed(network: nn.Module, walks: Walks) -> None:
    for clip in walks:
        with _usual_precision():
            encode(network, torch.from_numpy(clip)[None].to(DEVICE) / 255).embedding.cpu()


class Trainer:
    def __init__(self, network: nn.Module, recipe: Recipe, classes: int) -> None:
        self.network = in_default_layout(network).train()
        self.objective = Objective(recipe, torch.Size([16, 256]), classes, {}).to(DEVICE)
        parameters = [*network.parameters(), *self.objective.parameters()]
        self.optimizer = torch.optim.SGD(
            parameters, recipe.learning_rate, momentum=0.9, weight_decay=recipe.weight_decay
        )
        self.scaler = torch.amp.GradScaler(enabled=DEVICE.type == "cuda")

    def step(self, batch: Batch) -> None:
        self.optimizer.zero_grad()
        with _usual_precision():
            encoded = encode(self.network, batch.inputs)
        self.scaler.scale(self.objective(encoded, batch.classes)["loss"]).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()


def search(probes: np.ndarray, gallery: np.ndarray) -> np.ndarray:
    """A loop over the parts that builds the whole matrix."""
    ones, others = (torch.from_numpy(side).to(DEVICE).unbind(1) for side in (probes, gallery))
    total = torch.zeros(len(probes), len(gallery), device=DEVICE)
    for one, other in zip(ones, others, strict=True):
        total += (one.square().sum(1)[:, None] + other.square().sum(1) - 2 * one @ other.T).relu().sqrt()
    return (total / len(ones)).argmin(1).cpu().numpy()


def prepare_sequence(folder: Path, out: Path) -> None:
    """Read and align each frame with NumPy and OpenCV, and pickle the stack."""
    frames = []
    for file in sorted(folder.glob("*.png")):
        image = np.asarray(cv2.imread(str(file), cv2.IMREAD_GRAYSCALE))
        if image.sum() <= 10_000:
            continue
        rows = np.flatnonzero(image.sum(axis=1))
        image = image[rows[0] : rows[-1] + 1]
        image = cv2.resize(image, (int(64 * image.shape[1] / image.shape[0]), 64), interpolation=cv2.INTER_CUBIC)
        centre = int(np.argmax(image.sum(axis=0).cumsum() > image.sum() / 2))
        frames.append(np.pad(image, ((0, 0), (32, 32)))[:, centre : centre + 64])
    out.write_bytes(pickle.dumps(np.array(frames)))
