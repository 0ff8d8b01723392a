"""The default rejector: Dirichlet evidence from a search's cohort distances, with a calibrated operating point."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.openset.calibration import DEFAULT_STRANGER_RATE, compute_score_histograms
from workbench.openset.cohort import COHORT_SIZE, MATED_CORRECT, NON_MATED, SearchResult
from workbench.openset.dirichlet import annealing, compute_evidential_loss, encode_one_hot, masses
from workbench.openset.quality import compute_quality, fit_quality_model
from workbench.openset.rejector import MatchScores, Rejector, State
from workbench.openset.simulation import CalibrationSet, SimulatedSearches, simulate_searches

SIMULATION_ROUND_COUNT = 128
HIDDEN_SIZE = 16
MAX_EVIDENCE = 60.0
KL_WEIGHT = 0.02  # the paper's weight of 1 leaves too little evidence to separate likely matches from certain ones
STEP_COUNT, BATCH_SIZE = 400, 2048
LEARNING_RATE, WEIGHT_DECAY = 0.04, 1.0


def _compute_log_ratios(result: SearchResult, scale: Tensor) -> Tensor:
    """Return log(nearest distance / scale), then log(context / nearest distance). Missing context is NaN."""
    nearest = (result.distance / scale).clamp(min=1e-3).log()[:, None]
    return torch.cat([nearest, (result.context / scale).clamp(min=1e-3).log() - nearest], dim=1)


def _compute_context_availability(result: SearchResult) -> Tensor:
    """Return (search, 3) values from 0 to 1: has a cohort, its relative log size, and has a second genuine entry."""
    sizes = result.cohort_size
    columns = (sizes > 0, sizes.log1p() / np.log1p(COHORT_SIZE), result.context[:, 0].isfinite())
    return torch.stack([column.float() for column in columns], dim=1)


def _compute_inputs(state: State, result: SearchResult) -> Tensor:
    log_ratios = _compute_log_ratios(result, state["scale"]).clamp(state["low"], state["high"])
    standardized = ((log_ratios - state["mean"]) / state["deviation"]).nan_to_num(0)
    return torch.cat([standardized, _compute_context_availability(result)], dim=1)


def _compute_evidence(state: State, inputs: Tensor) -> Tensor:
    hidden = F.linear(inputs, state["hidden.weight"], state["hidden.bias"]).tanh()
    logits = F.linear(inputs, state["direct.weight"], state["direct.bias"]) + F.linear(hidden, state["output.weight"])
    return MAX_EVIDENCE * (logits - 2).sigmoid()


def _train_collector(inputs: Tensor, searches: SimulatedSearches) -> State:
    layers = nn.ModuleDict()
    layers["direct"] = nn.Linear(inputs.shape[1], 2)
    layers["hidden"] = nn.Linear(inputs.shape[1], HIDDEN_SIZE)
    layers["output"] = nn.Linear(HIDDEN_SIZE, 2, bias=False)
    state: State = dict(layers.named_parameters())
    # The direct path has no weight decay, so that the collector stays nearly linear when there are few subjects.
    groups = [
        {"params": layer.parameters(), "weight_decay": 0.0 if name == "direct" else WEIGHT_DECAY}
        for name, layer in layers.items()
    ]
    optimizer = torch.optim.AdamW(groups, LEARNING_RATE, fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEP_COUNT)
    priors = torch.where(searches.outcomes == NON_MATED, DEFAULT_STRANGER_RATE, 1 - DEFAULT_STRANGER_RATE)
    targets = encode_one_hot(searches.outcomes == MATED_CORRECT)
    indices = torch.multinomial(searches.weights * priors, STEP_COUNT * BATCH_SIZE, replacement=True)
    with torch.enable_grad():
        for step, batch in enumerate(indices.view(STEP_COUNT, BATCH_SIZE)):
            optimizer.zero_grad()
            kl_weight = KL_WEIGHT * annealing(50 * step / STEP_COUNT)
            compute_evidential_loss(_compute_evidence(state, inputs[batch]), targets[batch], kl_weight).backward()
            optimizer.step()
            scheduler.step()
    return {name: weight.detach() for name, weight in state.items()}


def _compute_masses(state: State, result: SearchResult, quality: Tensor | float) -> Tensor:
    _, cohort_fraction, has_second_entry = _compute_context_availability(result).T
    discount_factor = quality * (0.3 + 0.7 * cohort_fraction) * (0.7 + 0.3 * has_second_entry)
    return masses(_compute_evidence(state, _compute_inputs(state, result)) * discount_factor[:, None])


class Evidential(Rejector):
    """Evidence is discounted for a small cohort, for a subject with one entry, and for a probe of low quality."""

    calibrated = learns_metric = True

    @classmethod
    def learn(cls, data: CalibrationSet, held_out: list[CalibrationSet], rng: np.random.Generator) -> State:
        searches = simulate_searches(held_out, SIMULATION_ROUND_COUNT, rng)
        state = {"scale": torch.tensor([fold.mean_distance for fold in held_out]).mean()}
        log_ratios = _compute_log_ratios(searches.result, state["scale"])
        mean = log_ratios.nanmean(0)
        deviation = (log_ratios - mean).square().nanmean(0).sqrt().clamp(min=1e-3)
        # A column that no simulated search had is NaN here, so every later search treats it as missing.
        state |= {"mean": mean, "deviation": deviation, "low": mean - 6 * deviation, "high": mean + 6 * deviation}
        state |= _train_collector(_compute_inputs(state, searches.result), searches)
        state |= compute_score_histograms(_compute_masses(state, searches.result, 1.0)[:, 0], searches)
        return state | fit_quality_model(data, rng)

    def opinion(self, result: SearchResult, probes: Tensor, entries: Tensor) -> MatchScores:
        belief = _compute_masses(self.state, result, compute_quality(self.state, probes)[result.probe_indices])
        return MatchScores(belief[:, 0], belief)
