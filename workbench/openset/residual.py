"""The evidential paper's method as published, and its two baselines on the same residual features."""

from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.core.device import linear
from workbench.core.progress import create_progress_bar
from workbench.core.validation import validate_choice, validate_integer
from workbench.openset.cohort import SearchResult
from workbench.openset.dirichlet import annealing, compute_evidential_loss, encode_one_hot, masses
from workbench.openset.mining import MINERS
from workbench.openset.rejector import MatchScores, Rejector, State, convert_probability_to_masses
from workbench.openset.simulation import CalibrationSet

ROUND_COUNT, DECAY_INTERVAL_ROUNDS, LEARNING_RATE = 50, 10, 1e-3


def _compute_logits(state: State, first: Tensor, second: Tensor) -> Tensor:
    residual = (first - second).abs_().flatten(1).div(state["unit"]) - 1
    hidden = linear(residual, state["hidden.weight"], state["hidden.bias"]).relu_()
    return F.linear(hidden, state["output.weight"], state["output.bias"])


class Residual(Rejector):
    """Two layers map |probe - nearest entry| to evidence. It accepts where match > mismatch + uncertainty."""

    inline_option = "mining"
    supports_metric = False
    default_mining: ClassVar[str] = "batch"

    @staticmethod
    def compute_loss(logits: Tensor, targets: Tensor, round_number: int) -> Tensor:
        return compute_evidential_loss(logits.relu(), targets, annealing(round_number))

    @staticmethod
    def compute_masses(logits: Tensor) -> Tensor:
        return masses(logits.relu())

    @classmethod
    def learn(
        cls,
        data: CalibrationSet,
        held_out: list[CalibrationSet],
        rng: np.random.Generator,
        mining: str | None = None,
        hidden: int = 544,
        steps_per_round: int = 10,
    ) -> State:
        validate_choice("mining", mining := mining or cls.default_mining, MINERS)
        hidden, mine_triplets = validate_integer("hidden", hidden, 1), MINERS[mining]

        def sample_pairs() -> tuple[Tensor, Tensor]:
            """Return the two sides of the genuine pairs, followed by equally many impostor pairs."""
            anchors, positives, negatives = mine_triplets(data, rng)
            return data.embeddings[anchors.repeat(2)], data.embeddings[torch.cat([positives, negatives])]

        layers = nn.ModuleDict(
            {"hidden": nn.Linear(data.embeddings[0].numel(), hidden), "output": nn.Linear(hidden, 2)}
        )
        nn.init.ones_(layers.state_dict()["output.bias"])  # ReLU evidence that starts below zero has no gradient
        # Residuals are centred on their mean. All-positive inputs drive the evidence to zero within a few steps.
        unit = torch.sub(*sample_pairs()).abs().mean().clamp(min=1e-30)
        state = {"unit": unit, "cut": torch.tensor(0.5), **dict(layers.named_parameters())}
        optimizer = torch.optim.Adam(layers.parameters(), fused=True)
        with create_progress_bar("Fitting", ROUND_COUNT, "rounds") as bar, torch.enable_grad():
            for round_number in range(ROUND_COUNT):
                optimizer.param_groups[0]["lr"] = LEARNING_RATE * 0.1 ** (round_number // DECAY_INTERVAL_ROUNDS)
                for _ in range(validate_integer("steps_per_round", steps_per_round, 1)):
                    logits = _compute_logits(state, *sample_pairs())
                    targets = encode_one_hot(torch.arange(len(logits)) < len(logits) // 2)
                    optimizer.zero_grad()
                    cls.compute_loss(logits, targets, round_number).backward()
                    optimizer.step()
                bar.update()
        return {name: tensor.detach() for name, tensor in state.items()}

    def opinion(self, result: SearchResult, probes: Tensor, entries: Tensor) -> MatchScores:
        # Galleries that differ in a few subjects mostly return the same entry, so each distinct pair is scored once.
        pair_ids, inverse = (result.probe_indices * len(entries) + result.entry_indices).unique(return_inverse=True)
        logits = [
            _compute_logits(self.state, probes[chunk // len(entries)], entries[chunk % len(entries)])
            for chunk in pair_ids.split(1024)
        ]
        belief = self.compute_masses(torch.cat(logits))[inverse]
        return MatchScores(belief[:, 0], belief)  # the masses sum to 1, so the paper's rule is match > 0.5


class Classifier(Residual):
    """The same network and pairs, trained with cross-entropy."""

    @staticmethod
    def compute_loss(logits: Tensor, targets: Tensor, round_number: int) -> Tensor:
        return F.cross_entropy(logits, targets)

    @staticmethod
    def compute_masses(logits: Tensor) -> Tensor:
        return convert_probability_to_masses(logits.softmax(1)[:, 0])


class Anomaly(Classifier):
    """The classifier trained on random pairs, with all impostor pairs as one class of anomalies."""

    default_mining = "random"
