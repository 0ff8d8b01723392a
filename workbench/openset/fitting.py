"""Parse a method's name and options, and fit it."""

import inspect
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr

from workbench.core.errors import WorkbenchError, WorkbenchWarning
from workbench.core.labels import get_column
from workbench.core.seeding import fork_seeded_rng
from workbench.core.serialization import read_tensors
from workbench.core.validation import validate_choice, validate_integer
from workbench.openset.baselines import AcceptAll, Similarity, Threshold, Verification
from workbench.openset.cohort import MATED_CORRECT, GallerySize
from workbench.openset.evidential import Evidential
from workbench.openset.metric import Metric, learn_metric
from workbench.openset.rejector import HEADER_FIELDS, Rejector, State, StrangerRate, describe_fitting_data
from workbench.openset.residual import Anomaly, Classifier, Residual
from workbench.openset.simulation import CalibrationSet, simulate_searches
from workbench.retrieval.embeddings import get_model_identity, validate_embeddings
from workbench.retrieval.protocols import resolve_protocol

METHODS: dict[str, type[Rejector]] = {
    "none": AcceptAll,
    "verification": Verification,
    "similarity": Similarity,
    "classifier": Classifier,
    "anomaly": Anomaly,
    "residual": Residual,
    "threshold": Threshold,
    "evidential": Evidential,
}
STARTER = Path(__file__).with_name("starter.safetensors")
STARTER_NAMES = ("starter", "starter-v1")
METRIC_SUFFIX = "+metric"
MIN_ACCEPT_FRACTION = 0.5
MIN_RELIABLE_SUBJECT_COUNT = 8


@dataclass(frozen=True)
class Method:
    """A rejector class with its configuration. ``options`` are the keywords of its ``learn``."""

    name: str
    rejector_class: type[Rejector]
    options: Mapping[str, Any]
    learns_metric: bool


def parse_method(text: str, *, metric: bool | None = None, **options: Any) -> Method:
    """Parse ``name[:value][+metric]``, such as ``"residual:random"``, with the ``options`` of ``fit``."""
    name, _, value = str(text).removesuffix(METRIC_SUFFIX).partition(":")
    validate_choice("method", name, METHODS)
    rejector_class = METHODS[name]
    if metric and not rejector_class.learns_metric:
        text = text.removesuffix(METRIC_SUFFIX) + METRIC_SUFFIX
    if value:
        option_name = rejector_class.inline_option or value
        options[option_name] = value
        with suppress(ValueError):
            options[option_name] = float(value)
    for option_name in options:
        parameter_names = list(inspect.signature(rejector_class.learn).parameters)[3:]
        validate_choice(f"setting of {text}", option_name, ["metric", *parameter_names])
    learns_metric = text.endswith(METRIC_SUFFIX) or (rejector_class.learns_metric and metric is not False)
    if learns_metric and not rejector_class.supports_metric:
        supported = ", ".join(name for name, candidate in METHODS.items() if candidate.supports_metric)
        raise WorkbenchError(f"method={text!r} cannot use a learnt metric. These can: {supported}.")
    return Method(text, rejector_class, options, learns_metric)


class Fitter:
    """Fits methods on one set of embeddings. They share its distances and its learnt metric."""

    def __init__(
        self, embeddings: xr.DataArray, protocol: str | None, gallery_per_subject: int | None, seed: int
    ) -> None:
        self._embeddings, self._seed = validate_embeddings(embeddings), validate_integer("seed", seed, 0)
        if gallery_per_subject is not None:
            validate_integer("gallery_per_subject", gallery_per_subject, 1)
        self._data = CalibrationSet.from_embeddings(
            self._embeddings,
            resolve_protocol(self._embeddings, protocol),
            protocol_only=protocol is not None,
            gallery_per_subject=gallery_per_subject,
            seed=seed,
        )
        if not self._data.mean_distance > 0:
            raise WorkbenchError("The fitting embeddings are all the same point. Check the model's training history.")
        self.fitted_on = describe_fitting_data(self._embeddings, self._data.source_indices)

    @cached_property
    def _metric_and_folds(self) -> tuple[Metric | None, list[CalibrationSet]]:
        with fork_seeded_rng(self._seed):
            return learn_metric(self._data, np.random.default_rng(self._seed))

    def _learn_state(self, method: Method, data: CalibrationSet, held_out: list[CalibrationSet]) -> State:
        with fork_seeded_rng(self._seed):
            return method.rejector_class.learn(data, held_out, np.random.default_rng(self._seed), **method.options)

    def _list_caveats(self, method: Method) -> list[str]:
        caveats = []
        subject_count, used_count = len(self.fitted_on["subjects"]), len(np.unique(self._data.subject_ids))
        if get_column(self._embeddings, "seen").astype(bool).any():
            caveats.append("the rejector was fitted on training subjects: the model trained on them, so they look easy")
        if method.rejector_class.calibrated and subject_count < MIN_RELIABLE_SUBJECT_COUNT:
            caveats.append(f"the rejector was fitted on only {subject_count} people, so its rates are rough")
        if used_count < subject_count:
            caveats.append(f"the rejector was fitted on a sample of {used_count:,} of the {subject_count:,} subjects")
        return caveats

    @torch.no_grad()
    def fit(self, method: Method) -> Rejector:
        metric, held_out = self._metric_and_folds if method.learns_metric else (None, [self._data])
        state, source = self._learn_state(method, self._data, held_out), get_model_identity(self._embeddings)
        warning = "\n".join(self._list_caveats(method))
        return method.rejector_class(method.name, state, metric, source, self.fitted_on, warning=warning)

    @torch.no_grad()
    def measure_accept_fraction(self, method: Method, rejector: Rejector) -> float:
        """Return the fraction of correct matches that ``method`` accepts, on held-out subjects if there are enough."""
        rng, test_data = np.random.default_rng(self._seed), self._data
        counts = np.unique(self._data.subject_ids, return_counts=True)[1]
        if len(counts) >= MIN_RELIABLE_SUBJECT_COUNT and counts.min() > 1:
            train_data, test_data = self._data.split_folds(4, rng)[0]
            rejector = replace(rejector, state=self._learn_state(method, train_data, [train_data]))
        searches = simulate_searches([test_data], 8, rng)
        scores = rejector.opinion(searches.result, test_data.embeddings, test_data.embeddings)
        accepted = rejector.decide(scores, GallerySize(1, 1)).accepted
        return float(accepted[searches.outcomes == MATED_CORRECT].float().mean())


def flag_collapse(rejector: Rejector, accept_fraction: float) -> Rejector:
    """Return ``rejector``, marked as collapsed if it is a collector that accepts too few correct matches."""
    if rejector.collapsed or not isinstance(rejector, Residual) or not accept_fraction < MIN_ACCEPT_FRACTION:
        return rejector
    caveat = (
        f"method={rejector.method!r} has collapsed: it accepts {accept_fraction:.0%} of held-out correct matches "
        f"(minimum {MIN_ACCEPT_FRACTION:.0%}); use method='evidential'"
    )
    return replace(rejector, collapsed=True, warning=f"{caveat}\n{rejector.warning}".strip())


def fit(
    embeddings: xr.DataArray,
    *,
    method: str = "evidential",
    stranger_rate: StrangerRate = None,
    false_accept_rate: float | None = None,
    protocol: str | None = None,
    gallery_per_subject: int | None = None,
    seed: int = 0,
    **options: Any,
) -> Rejector:
    """Fit a rejector.

    Parameters
    ----------
    embeddings
        Labelled embeddings of subjects that the model did not train on, and that will not be tested.
    method
        ``evidential``, ``threshold``, ``none``, the paper's ``residual``, or its baselines ``classifier``,
        ``verification``, ``anomaly`` and ``similarity``. A suffix may set an option or the metric, as in
        ``"residual:random"``, ``"similarity:0.9"`` and ``"threshold+metric"``.
    stranger_rate, false_accept_rate
        The operating point, from 0 to 1. The default is the best accuracy with 30% strangers. ``stranger_rate="auto"``
        estimates the rate from each batch of probes; otherwise each probe is decided alone.
    protocol, gallery_per_subject
        How the gallery will be built, if that is known. By default many types of gallery are simulated.
    seed
        The seed of the simulation and of the training.
    **options
        ``metric=`` turns the learnt metric on or off. ``residual`` takes ``mining=`` (batch, random or whole),
        ``hidden=`` and ``steps_per_round=``; ``similarity`` takes ``threshold=``.

    Returns
    -------
    A Rejector, for ``wb.Gallery``.

    Examples
    --------
    >>> features = wb.embeddings([[0], [1], [5], [6], [10], [11]], subject=list("aabbcc"))
    >>> wb.openset.fit(features, method="threshold", false_accept_rate=0.1).fitted_on["subjects"]
    ['a', 'b', 'c']
    """
    parsed = parse_method(method, **options)
    operating_point: dict[str, Any] = {"stranger_rate": stranger_rate, "false_accept_rate": false_accept_rate}
    parsed.rejector_class(parsed.name, {}, None, {}).with_settings(**operating_point)  # validate before fitting
    fitter = Fitter(embeddings, protocol, gallery_per_subject, seed)
    rejector = fitter.fit(parsed)
    if isinstance(rejector, Residual):
        rejector = flag_collapse(rejector, fitter.measure_accept_fraction(parsed, rejector))
    if rejector.collapsed:
        warnings.warn(rejector.warning, WorkbenchWarning, stacklevel=2)
    return rejector.with_settings(**operating_point)


def restore_rejector(header: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> Rejector:
    """Rebuild a rejector from the content of a rejector file or a gallery file."""
    state, metric = (
        {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        for prefix in ("state.", "metric.")
    )
    fields = {name: header[name] for name in HEADER_FIELDS}
    return parse_method(header["method"]).rejector_class(state=state, metric=metric or None, **fields)


def starter(
    name: str = "starter", *, stranger_rate: StrangerRate = None, false_accept_rate: float | None = None
) -> Rejector:
    """Load a starter model's rejector. It was calibrated on synthetic subjects, so fit your own for real ones.

    Parameters
    ----------
    name
        The model: ``"starter"`` or ``"starter-v1"``.
    stranger_rate, false_accept_rate
        The operating point, as in ``wb.openset.fit``.

    Returns
    -------
    A Rejector for that model's embeddings.

    Examples
    --------
    >>> wb.openset.starter(stranger_rate=0.1).stranger_rate
    0.1
    """
    validate_choice("name", name, STARTER_NAMES)
    rejector = restore_rejector(*read_tensors(STARTER.with_stem(name), "rejector"))
    return rejector.with_settings(stranger_rate=stranger_rate, false_accept_rate=false_accept_rate)
