"""The evidential paper's experiment: each method at rising stranger rates."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from numpy.typing import NDArray

from workbench.core.device import Device
from workbench.core.errors import WorkbenchError, format_items
from workbench.core.labels import get_column, get_unique_labels, match_labels
from workbench.core.progress import create_progress_bar
from workbench.core.provenance import ResultType
from workbench.core.validation import validate_fraction, validate_integer
from workbench.openset import curves
from workbench.openset.calibration import compute_size_correction
from workbench.openset.cohort import COHORT_SIZE, MATED_CORRECT, NON_MATED, GalleryIndex, SearchResult, get_gallery_size
from workbench.openset.fitting import METRIC_SUFFIX, Fitter, Method, flag_collapse, parse_method
from workbench.openset.rejector import MatchScores, Rejector, StrangerRate, find_fitting_subjects
from workbench.openset.simulation import sample_per_subject
from workbench.retrieval.bootstrap import compute_percent
from workbench.retrieval.caveats import describe_searches
from workbench.retrieval.distances import convert_to_tensor
from workbench.retrieval.embeddings import get_model_identity, validate_embeddings, validate_same_model
from workbench.retrieval.protocols import Protocol, Search, resolve_protocol
from workbench.retrieval.ranking import count_views, prepare_searches

DEFAULT_RATES = (0, 0.15, 0.25, 0.35, 0.45, 0.55)
DEFAULT_METHODS = ("none", "verification", "classifier", "anomaly", "residual", "threshold", "evidential")
Methods = Sequence[str] | Mapping[str, str | Rejector]


class ViewSearch(NamedTuple):
    """The probes of ``search`` that are compared with one view of its gallery."""

    search: Search
    probe_mask: NDArray[np.bool_]
    gallery_mask: NDArray[np.bool_]

    def get_subjects(self) -> tuple[NDArray[np.str_], NDArray[np.str_]]:
        _, probes, gallery = self.search
        return get_column(probes, "subject")[self.probe_mask], get_column(gallery, "subject")[self.gallery_mask]


class Trials(NamedTuple):
    """One method's results, each as (gallery, search). There is one gallery for each rate and draw."""

    outcomes: NDArray[np.uint8]
    accepted: NDArray[np.bool_]
    scores: NDArray[np.float32]
    probabilities: NDArray[np.float32]  # of a correct match, as the method predicts it


def _iter_view_searches(searches: Sequence[Search], protocol: Protocol) -> Iterator[ViewSearch]:
    """Split searches by gallery view. As in the mean rank-1, same-view pairs are used only if there is one view."""
    for search in searches:
        probe_views, gallery_views = protocol.get_views(search.probes), protocol.get_views(search.gallery)
        is_single_view = len({*probe_views, *gallery_views}) == 1
        for view in get_unique_labels(gallery_views):
            if (probe_mask := (probe_views != view) | is_single_view).any():
                yield ViewSearch(search, probe_mask, gallery_views == view)


def _sample_removed_subjects(
    view_searches: Sequence[ViewSearch], rates: Sequence[float], draw_count: int, seed: int
) -> list[list[str]]:
    """Return the subjects to remove for each rate and draw. Probes without a mate count towards the rate."""
    subject_pairs = [view_search.get_subjects() for view_search in view_searches]
    non_mated_fraction = np.concatenate([~np.isin(probes, gallery) for probes, gallery in subject_pairs]).mean()
    probe_subjects, gallery_subjects = (np.unique(np.concatenate(side)) for side in zip(*subject_pairs, strict=True))
    candidates = get_unique_labels(np.intersect1d(probe_subjects, gallery_subjects))
    max_count = min(len(candidates), len(gallery_subjects) - 1)
    fractions = [(rate - non_mated_fraction) / max(1 - non_mated_fraction, 1e-9) for rate in rates]
    counts = [int(np.clip(round(fraction * len(candidates)), 0, max_count)) for fraction in fractions]
    orders = [np.random.default_rng([seed, draw]).permutation(candidates) for draw in range(draw_count)]
    return [sorted(order[:count].tolist()) for count in counts for order in orders]


def leave_out(
    embeddings: xr.DataArray,
    *,
    rate: float = 0.3,
    subject: str | Sequence[str] | None = None,
    protocol: str | None = None,
    seed: int = 0,
) -> tuple[xr.DataArray, xr.DataArray]:
    """Split embeddings into a gallery and probes, and leave some subjects out of the gallery.

    Parameters
    ----------
    embeddings
        Labelled embeddings.
    rate
        The fraction of probes whose subject is not enrolled. Whole subjects are removed, so it is approximate.
    subject
        The subjects to leave out, in place of ``rate``.
    protocol
        The protocol that assigns the roles. The default is that of the embeddings.
    seed
        The seed that selects the subjects.

    Returns
    -------
    ``(enrolled, probes)``. ``enrolled`` holds all views, so ``identify`` also finds same-view matches, and says so.

    Examples
    --------
    >>> features = wb.embeddings([[0], [1], [5], [6]], subject=list("aabb"), take=[1, 2, 1, 2])
    >>> enrolled, probes = wb.openset.leave_out(features, subject="b")
    >>> enrolled["sequence"].values.tolist(), probes["sequence"].values.tolist()
    (['a/1'], ['a/2', 'b/2'])
    """
    embeddings = validate_embeddings(embeddings)
    resolved_protocol = replace(resolve_protocol(embeddings, protocol), pairs={})
    (search,) = prepare_searches(embeddings, None, resolved_protocol)
    if subject is None:
        view_searches = list(_iter_view_searches([search], resolved_protocol))
        (removed_subjects,) = _sample_removed_subjects(view_searches, [validate_fraction("rate", rate)], 1, seed)
    else:
        removed_subjects = embeddings["subject"].values[match_labels(embeddings, {"subject": subject})].tolist()
    return search.gallery[~np.isin(search.gallery["subject"].values, removed_subjects)], search.probes


def _run_view_trials(
    view_search: ViewSearch,
    protocol: Protocol,
    removed_subjects: list[list[str]],
    rejectors: Mapping[str, Rejector],
    device: Device,
) -> dict[str, Trials]:
    """Rank one view once, and decide it with ``rejectors``, which share a metric, for each list of removed subjects."""
    search, probe_mask, gallery_mask = view_search
    probes, entries = search.probes[probe_mask], search.gallery[gallery_mask]
    probe_subjects, gallery_subjects = view_search.get_subjects()
    # Deep enough that a ranking holds several cohorts after the largest removal.
    subject_count = len(np.unique(gallery_subjects))
    depth = 6 * COHORT_SIZE * subject_count // max(subject_count - max(map(len, removed_subjects)), 1)
    index = GalleryIndex(entries, next(iter(rejectors.values())).transform, depth, device)
    ranker, probe_values = index.ranker, convert_to_tensor(probes.values)
    keep_masks = torch.ones(len(removed_subjects), ranker.subject_count, dtype=torch.bool)
    for keep_mask, subjects in zip(keep_masks, removed_subjects, strict=True):
        keep_mask[ranker.subject_ids[torch.from_numpy(np.isin(gallery_subjects, subjects))]] = False
    probe_ids = ranker.find_subject_ids(probe_subjects, gallery_subjects)

    outcome_blocks, score_blocks = [], {name: list[MatchScores]() for name in rejectors}
    for rows, ranking in index.iter_rankings(probe_values, protocol.make_exclusion(probes, entries)):
        result = SearchResult.concat([ranker.build_result(ranking, keep_mask) for keep_mask in keep_masks])
        is_mated = keep_masks[:, probe_ids[rows]] & ranking.has_mate(probe_ids[rows])
        is_nearest_mate = ranker.subject_ids[result.entry_indices] == probe_ids[rows].repeat(len(keep_masks))
        outcome_blocks.append(result.classify_outcomes(is_mated.flatten(), is_nearest_mate).byte())
        for name, rejector in rejectors.items():
            score_blocks[name].append(rejector.opinion(result, probe_values[rows], index.embeddings))

    def concat_blocks(blocks: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat([block.unflatten(0, (len(keep_masks), -1)) for block in blocks], dim=1)

    outcomes, trials = concat_blocks(outcome_blocks).numpy(), {}
    for name, rejector in rejectors.items():
        score_columns, mass_columns = zip(*score_blocks.pop(name), strict=True)
        scores, masses = concat_blocks(score_columns), None if mass_columns[0] is None else concat_blocks(mass_columns)
        decisions = [
            rejector.decide(
                MatchScores(scores[row], None if masses is None else masses[row]),
                get_gallery_size(ranker.entry_counts[keep_mask]),
                compute_size_correction(rejector, entries, np.flatnonzero(keep_mask[ranker.subject_ids]), device),
            )
            for row, keep_mask in enumerate(keep_masks)
        ]
        # If every subject of a view is removed, no search of it can be accepted.
        accepted = torch.stack([decision.accepted for decision in decisions]) & keep_masks.any(1, keepdim=True)
        probabilities = torch.stack([decision.masses[:, 0] + decision.masses[:, 2] / 2 for decision in decisions])
        trials[name] = Trials(
            outcomes, accepted.numpy(), scores.nan_to_num().numpy(), probabilities.nan_to_num().numpy()
        )
    return trials


@torch.no_grad()
def _run_trials(
    view_searches: Sequence[ViewSearch],
    protocol: Protocol,
    removed_subjects: list[list[str]],
    rejectors: Mapping[str, Rejector],
    device: Device,
) -> dict[str, Trials]:
    metric_groups: dict[int, dict[str, Rejector]] = {}
    for name, rejector in rejectors.items():
        metric_groups.setdefault(id(rejector.metric), {})[name] = rejector
    view_trials = {name: list[Trials]() for name in rejectors}
    with create_progress_bar("Searching", len(view_searches) * len(metric_groups), "galleries") as bar:
        for view_search in view_searches:
            for group in metric_groups.values():
                for name, trials in _run_view_trials(view_search, protocol, removed_subjects, group, device).items():
                    view_trials[name].append(trials)
                bar.update()
    return {
        name: Trials(*(np.concatenate(column, axis=1) for column in zip(*trials, strict=True)))
        for name, trials in view_trials.items()
    }


def _compute_measures(trials: Trials, shape: tuple[int, int], fpir: float) -> xr.Dataset:
    """Reduce trials to measures over ``shape``, which is (rate, draw), and to curves that pool each rate's draws."""
    outcomes, accepted, scores, probabilities = trials
    is_correct, is_non_mated = outcomes == MATED_CORRECT, outcomes == NON_MATED
    by_draw = {
        "accuracy": 100 * np.where(accepted, is_correct, is_non_mated).mean(-1),
        "stranger_share": 100 * is_non_mated.mean(-1),
        "false_accepts": compute_percent((accepted & is_non_mated).sum(-1), is_non_mated.sum(-1)),
        "true_accepts": compute_percent((accepted & is_correct).sum(-1), (~is_non_mated).sum(-1)),
        "fnir": [curves.compute_fnir(*row, 100 * fpir) for row in zip(scores, outcomes, strict=True)],
        "auroc": list(map(curves.compute_auroc, scores, outcomes)),
        "calibration_error": [error for _, _, error in map(curves.compute_reliability, probabilities, outcomes)],
    }
    thresholds = curves.find_thresholds(scores[is_non_mated], curves.FPIR_PERCENTS)
    outcomes, _, scores, probabilities = Trials._make(column.reshape(shape[0], -1) for column in trials)
    rate_rows = list(zip(scores, outcomes, strict=True))
    predicted, observed, _ = zip(*map(curves.compute_reliability, probabilities, outcomes), strict=True)
    by_rate = {
        "det": ("fpir", [curves.compute_fnir(*row, curves.FPIR_PERCENTS) for row in rate_rows]),
        "accuracy_at_fpir": ("fpir", [curves.compute_accuracy(*row, thresholds) for row in rate_rows]),
        "risk": ("coverage", [curves.compute_risk(*row) for row in rate_rows]),
        "stated_chance": ("confidence", predicted),
        "observed_chance": ("confidence", observed),
    }
    variables = {name: (("rate", "draw"), np.reshape(values, shape)) for name, values in by_draw.items()}
    return xr.Dataset(variables | {name: (("rate", dim), np.array(values)) for name, (dim, values) in by_rate.items()})


def _validate_fitting_data(source: Mapping[str, Any], fitted_on: dict[str, Any], test_on: xr.DataArray) -> None:
    advice = "Call wb.embed on both with one model."
    validate_same_model(source, get_model_identity(test_on), "The fitting and test embeddings", advice)
    if overlap := find_fitting_subjects(fitted_on, test_on):
        raise WorkbenchError(
            f"fit_on and test_on must be subject-disjoint, but {format_items(overlap)} are in both the fitting and the "
            "test set. Split them with walks.split(validation=...). If they are different people, name each dataset=."
        )


def _fit_rejectors(fitter: Fitter, methods: Methods | None, operating_point: dict[str, Any]) -> dict[str, Rejector]:
    def fit_method(method: Method) -> Rejector:
        rejector = fitter.fit(method)
        return rejector.with_settings(**operating_point) if rejector.calibrated else rejector

    if methods is None:
        rejectors = _fit_rejectors(fitter, DEFAULT_METHODS, operating_point)
        # Baselines in the learnt metric show how much of the default method's gain is due to the metric.
        extra_names = [] if rejectors["evidential"].metric is None else ["none", "threshold"]
        return rejectors | {name + METRIC_SUFFIX: fit_method(parse_method(name, metric=True)) for name in extra_names}
    named = methods if isinstance(methods, Mapping) else {name: name for name in np.atleast_1d(methods).tolist()}
    if not named:
        raise WorkbenchError(f"methods is empty. Choose from: {format_items(DEFAULT_METHODS)}.")
    parsed = {name: method if isinstance(method, Rejector) else parse_method(method) for name, method in named.items()}
    return {name: method if isinstance(method, Rejector) else fit_method(method) for name, method in parsed.items()}


def _subsample_gallery(search: Search, protocol: Protocol, max_count: int, seed: int) -> Search:
    """Keep at most ``max_count`` entries of each subject in each searched view."""
    gallery = search.gallery
    group_ids = pd.MultiIndex.from_arrays([get_column(gallery, "subject"), protocol.get_views(gallery)]).factorize()[0]
    indices = sample_per_subject(np.arange(len(gallery)), group_ids, max_count, np.random.default_rng(seed))
    return search._replace(gallery=gallery[indices])


def benchmark(
    fit_on: xr.DataArray,
    test_on: xr.DataArray,
    *,
    rates: Sequence[float] = DEFAULT_RATES,
    draws: int = 3,
    seed: int = 0,
    methods: Methods | None = None,
    protocol: str | None = None,
    gallery_per_subject: int | None = None,
    stranger_rate: StrangerRate = None,
    false_accept_rate: float | None = None,
    fpir: float = 0.01,
    device: Device = None,
) -> xr.Dataset:
    """Fit each method on one set of subjects, and test it on another set while removing subjects from the gallery.

    Parameters
    ----------
    fit_on, test_on
        Labelled embeddings from one model, with no subject in common.
    rates
        The fractions of probes that are strangers. The methods are not told them.
    draws
        The number of random sets of removed subjects for each rate.
    seed
        The seed of the fitting and of the draws.
    methods
        Names such as ``"residual:random"`` or ``"threshold+metric"``, or a dict of names and fitted rejectors. The
        default is every method except ``similarity``.
    protocol
        The protocol of the searches. The default is that of ``test_on``.
    gallery_per_subject
        The maximum number of entries for each subject in each searched view.
    stranger_rate, false_accept_rate
        The operating point of the calibrated methods, as in ``wb.openset.fit``.
    fpir
        The FPIR, from 0 to 1, at which ``fnir`` is reported.
    device
        The device of the searches.

    Returns
    -------
    Percentages over (method, rate, draw): ``accuracy``, which counts correct matches accepted and strangers rejected;
    ``false_accepts`` and ``true_accepts``; ``fnir`` at ``fpir``; ``auroc``; ``calibration_error``. Also the realised
    ``stranger_share``, the ``removed`` subjects, which methods ``collapsed``, and the curves ``det``,
    ``accuracy_at_fpir``, ``risk``, ``stated_chance`` and ``observed_chance``.

    Examples
    --------
    >>> fit_on = wb.embeddings([[0], [1], [5], [6]], subject=list("aabb"), take=[1, 2, 1, 2])
    >>> test_on = wb.embeddings([[20], [21], [30], [31]], subject=list("ccdd"), take=[1, 2, 1, 2])
    >>> table = wb.openset.benchmark(fit_on, test_on, methods=["none", "verification"], rates=[0, 0.5])
    >>> table["accuracy"].sel({"method": "none"}).mean("draw").values.tolist()
    [100.0, 50.0]
    """
    fit_on = validate_embeddings(fit_on, "The fitting embeddings")
    test_on = validate_embeddings(test_on, "The test embeddings")
    rates = list(dict.fromkeys(validate_fraction("rates", rate) for rate in np.atleast_1d(rates).tolist()))
    shape = validate_integer("len(rates)", len(rates), 1), validate_integer("draws", draws, 1)
    validate_fraction("fpir", fpir)
    resolved_protocol = resolve_protocol(test_on, protocol)
    fitter = Fitter(fit_on, resolved_protocol.name, gallery_per_subject, seed)
    _validate_fitting_data(get_model_identity(fit_on), fitter.fitted_on, test_on)
    searches = prepare_searches(test_on, None, resolved_protocol)
    provenance = describe_searches(searches, resolved_protocol)
    if resolved_protocol.by_view and count_views(*searches[0][1:]) > 1:
        provenance = provenance.with_caveats("each view is searched alone, and same-view matches are excluded")
    operating_point = {"stranger_rate": stranger_rate, "false_accept_rate": false_accept_rate}
    rejectors = _fit_rejectors(fitter, methods, operating_point)
    for rejector in rejectors.values():
        if rejector.fitted_on is not fitter.fitted_on:
            _validate_fitting_data(rejector.source, rejector.fitted_on, test_on)
    if gallery_per_subject:
        searches = [_subsample_gallery(search, resolved_protocol, gallery_per_subject, seed) for search in searches]

    view_searches = list(_iter_view_searches(searches, resolved_protocol))
    removed_subjects = _sample_removed_subjects(view_searches, rates, draws, seed)
    trials = _run_trials(view_searches, resolved_protocol, removed_subjects, rejectors, device)
    for name, (outcomes, accepted, _, _) in trials.items():
        is_correct = outcomes == MATED_CORRECT
        accept_percent = float(compute_percent(accepted[is_correct].sum(), is_correct.sum()))
        rejectors[name] = flag_collapse(rejectors[name], accept_percent / 100)
        provenance = provenance.with_caveats(*rejectors[name].list_caveats(searches[0].probes))

    gallery_subjects = [view_search.get_subjects()[1] for view_search in view_searches]
    subjects = get_unique_labels(np.concatenate(gallery_subjects))
    removed_masks = np.reshape([np.isin(subjects, removed) for removed in removed_subjects], (*shape, -1))
    table = xr.concat([_compute_measures(trials[name], shape, fpir) for name in rejectors], "method")
    table = table.assign(
        stranger_share=table["stranger_share"][0],
        removed=(("rate", "draw", "subject"), removed_masks),
        collapsed=("method", [rejector.collapsed for rejector in rejectors.values()]),
    )
    table.coords.update({"method": list(rejectors), "rate": rates, "draw": np.arange(draws), "subject": subjects})
    table.coords.update(curves.COORDINATES)
    table.attrs = {
        "seed": seed,
        "fnir_at_fpir": 100 * fpir,
        "operating_point": json.dumps(operating_point),
        "gallery_per_subject": max(int(np.unique(column, return_counts=True)[1].max()) for column in gallery_subjects),
    }
    return provenance.attach(table, ResultType.BENCHMARK)
