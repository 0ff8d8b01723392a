"""A network, its objective and its optimizers: everything that one training step changes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from workbench.core.device import autocast
from workbench.core.distributed import get_rank_and_world_size
from workbench.core.errors import WorkbenchError
from workbench.core.progress import create_progress_bar
from workbench.core.seeding import fork_seeded_rng
from workbench.models.layers import Conv, to_channels_last
from workbench.models.network import Encoded, encode
from workbench.models.prompts import Choice
from workbench.training.batches import Batch, BatchSource
from workbench.training.losses import ExtraLoss, Objective
from workbench.training.optimizers import Optimizers
from workbench.training.recipes import Recipe


class _NetworkWithObjective(nn.Module):
    def __init__(self, network: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.network, self.objective = network, objective
        self.choice: Choice | None = None

    def forward(self, batch: Batch, settings: dict[str, Any]) -> dict[str, Tensor]:
        encoded = encode(self.network, batch.inputs, **settings)
        has_prompts = encoded.prompts is not None and encoded.prompts.chosen.shape[-1] > 0
        self.choice = encoded.prompts if has_prompts else None
        return self.objective(Encoded(encoded.embedding, self.choice), batch.classes, batch.targets)


class TrainStep:
    """Trains ``network`` in place on batches of ``source``."""

    def __init__(
        self,
        network: nn.Module,
        source: BatchSource,
        recipe: Recipe,
        *,
        seed: int,
        device: torch.device,
        precision: str,
        losses: Mapping[str, ExtraLoss] | None = None,
    ) -> None:
        self.recipe, self._device, self._precision = recipe, device, precision
        self._rank, world_size = get_rank_and_world_size()
        if world_size > 1 and device.type == "cuda":
            network = nn.SyncBatchNorm.convert_sync_batchnorm(network)
        with torch.no_grad():
            example = next(source.iter_batches(recipe.steps - 1, device)).inputs[:1]
            shape = encode(network.to(device).eval(), example).embedding.shape[1:]
        with fork_seeded_rng(seed):
            objective = Objective(recipe, shape, source.class_count, losses or {}, source.target_count)
        self.network, self.module = network, _NetworkWithObjective(network, objective).to(device).train()
        for module in network.modules():
            if isinstance(module, Conv):
                module.conv.weight.data = to_channels_last(module.conv.weight.data)
            elif recipe.freeze_norm and hasattr(module, "running_mean"):
                module.eval()
        if recipe.compile and device.type == "cuda":
            getattr(network, "backbone", network).compile()
        self._forward: nn.Module = self.module
        if world_size > 1:  # a step with k = 0 leaves the prompts unused
            self._forward = DistributedDataParallel(self.module, find_unused_parameters=True)
        self._optimizers = Optimizers(recipe, network, objective)
        self._scaler = torch.amp.GradScaler(device.type, enabled=precision == "float16")

    def compute_gradients(self, batch: Batch) -> dict[str, Tensor]:
        """Return the losses of a batch, and leave their gradients on the weights."""
        rng = np.random.default_rng(batch.seed)
        choices = {"window": self.recipe.windows, "k": self.recipe.ks}
        settings = {name: values[rng.integers(len(values))] for name, values in choices.items() if values}
        torch.manual_seed(batch.seed + self._rank)  # for any dropout in a user's network
        self.module.zero_grad()
        with autocast(self._device, self._precision):
            terms = self._forward(batch, settings)
        self._scaler.scale(terms["loss"]).backward()
        return terms | {"loss": terms["loss"].detach()}

    def run(self, batch: Batch, step_index: int) -> dict[str, Tensor]:
        terms = self.compute_gradients(batch)
        self._optimizers.step(step_index, self._scaler)
        if self.module.choice is not None and (finish_step := getattr(self.network, "finish_step", None)):
            terms |= finish_step(self.module.choice, batch.seed)
        return terms

    def get_state(self) -> dict[str, Tensor]:
        scaler = {f"scaler.{name}": torch.tensor(value) for name, value in self._scaler.state_dict().items()}
        return self.module.state_dict() | self._optimizers.get_state() | scaler

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        self.module.load_state_dict({name: tensors[name] for name in self.module.state_dict()})
        self._optimizers.load_state(tensors)
        if "scaler.scale" in tensors:
            self._scaler.load_state_dict({name: tensors[f"scaler.{name}"].item() for name in self._scaler.state_dict()})


class _HeadOnly(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, features: Tensor, **settings: Any) -> Encoded:
        return self.network.forward_head(features, **{"window": self.network.window, "k": self.network.k} | settings)


def refit_head(network: nn.Module, features: BatchSource, recipe: Recipe, *, seed: int, device: torch.device) -> None:
    """Train the head of ``network`` in place on backbone features, at the network's own window and k."""
    with fork_seeded_rng(seed, device), torch.enable_grad():
        step = TrainStep(_HeadOnly(network), features, recipe, seed=seed, device=device, precision="float32")
        with create_progress_bar("Refitting", recipe.steps, "steps") as bar:
            for step_index, batch in enumerate(features.iter_batches(0, device)):
                step.run(batch, step_index)
                bar.update()
    network.cpu().eval().zero_grad()
    if not all(weight.isfinite().all() for weight in network.parameters()):
        raise WorkbenchError("The loss turned NaN while refitting. Try again with a lower learning_rate=.")
