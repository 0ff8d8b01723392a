"""A recipe's optimizers, and their state as named tensors."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from workbench.training.recipes import Recipe

MUON_RATE_FACTOR = 7  # Muon's learning rate over AdamW's


def _view_as_matrix(tensor: Tensor) -> Tensor:
    """Flatten all axes but the first, in memory order, so that a channels-last weight stays a view."""
    return tensor.detach().as_strided((len(tensor), tensor[0].numel()), (tensor[0].numel(), 1))


class Optimizers:
    """SGD or AdamW. With ``optimizer="muon"``, Muon takes the hidden convolution and linear weights from AdamW."""

    def __init__(self, recipe: Recipe, network: nn.Module, objective: nn.Module) -> None:
        self._recipe = recipe
        self._muon_views: dict[Tensor, Tensor] = {}
        if recipe.optimizer == "muon":
            layers = [module for module in network.modules() if isinstance(module, nn.Conv2d | nn.Conv3d | nn.Linear)]
            weights = [layer.weight for layer in layers if layer.weight.requires_grad and layer.weight.shape[1] > 1]
            self._muon_views = {weight: _view_as_matrix(weight) for weight in weights}
        parameters = [*network.parameters(), *objective.parameters()]
        others = [weight for weight in parameters if weight.requires_grad and weight not in self._muon_views]
        rate, decay = recipe.learning_rate, recipe.weight_decay
        self.by_name: dict[str, torch.optim.Optimizer] = {}
        if recipe.optimizer == "sgd":
            self.by_name["optimizer"] = torch.optim.SGD(others, rate, momentum=0.9, weight_decay=decay, fused=True)
        else:
            self.by_name["optimizer"] = torch.optim.AdamW(others, rate, weight_decay=decay, fused=True)
        if self._muon_views:
            self.by_name["muon"] = torch.optim.Muon(list(self._muon_views.values()), rate, weight_decay=decay)

    def step(self, step_index: int, scaler: torch.amp.GradScaler) -> None:
        for weight, view in self._muon_views.items():
            view.grad = None if weight.grad is None else _view_as_matrix(weight.grad)
        for name, optimizer in self.by_name.items():
            factor = MUON_RATE_FACTOR if name == "muon" else 1
            optimizer.param_groups[0]["lr"] = factor * self._recipe.get_learning_rate(step_index)
            scaler.step(optimizer)
        scaler.update()

    def get_state(self) -> dict[str, Tensor]:
        return {
            f"{name}.{index}.{key}": value
            for name, optimizer in self.by_name.items()
            for index, state in optimizer.state_dict()["state"].items()
            for key, value in state.items()
        }

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        for name, optimizer in self.by_name.items():
            states: dict[int, dict[str, Tensor]] = {}
            for tensor_name, value in tensors.items():
                if tensor_name.startswith(f"{name}."):
                    _, index, key = tensor_name.split(".")
                    weight = optimizer.param_groups[0]["params"][int(index)]
                    # A fused optimizer iterates over raw memory, so a moment needs the strides of its weight.
                    moment = torch.empty_like(weight).copy_(value) if value.ndim else value
                    states.setdefault(int(index), {})[key] = moment
            optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
