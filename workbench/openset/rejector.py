"""The base class of rejectors, and the step from a score to a decision."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from workbench.core.errors import WorkbenchError
from workbench.core.files import PathLike, write_bytes
from workbench.core.labels import get_column, get_nonempty_labels
from workbench.core.provenance import get_provenance
from workbench.core.serialization import pack_tensors
from workbench.core.summary import Summarised
from workbench.core.validation import validate_fraction
from workbench.openset.calibration import DEFAULT_STRANGER_RATE, Calibration, SizeCorrection
from workbench.openset.cohort import GallerySize, SearchResult
from workbench.openset.metric import Metric, apply_metric
from workbench.openset.simulation import CalibrationSet

State = dict[str, Tensor]
StrangerRate = float | Literal["auto"] | None
MASSES = ("match", "mismatch", "uncertainty")
HEADER_FIELDS = ("method", "source", "fitted_on", "stranger_rate", "false_accept_rate", "collapsed", "warning")


class MatchScores(NamedTuple):
    score: Tensor  # higher where the nearest subject is more likely to be the probe's
    masses: Tensor | None = None  # (search, 3), in the order of MASSES


class Decision(NamedTuple):
    accepted: Tensor
    masses: Tensor
    threshold: float
    stranger_rate: float | None


def convert_probability_to_masses(probability: Tensor) -> Tensor:
    """Return masses with zero uncertainty."""
    return torch.stack([probability, 1 - probability, torch.zeros_like(probability)], dim=1)


def _get_unqualified_subjects(embeddings: xr.DataArray) -> np.ndarray:
    """Return the subject labels without the ``dataset:`` prefix that concatenation may have added."""
    rows = zip(get_column(embeddings, "subject").tolist(), get_column(embeddings, "dataset").tolist(), strict=True)
    return np.array([subject.removeprefix(f"{dataset}:") for subject, dataset in rows])


def describe_fitting_data(embeddings: xr.DataArray, used_indices: np.ndarray) -> dict[str, Any]:
    """Return a rejector's ``fitted_on``. The digests recognise its sequences under any other data set name."""
    provenance = get_provenance(embeddings)
    subjects, datasets = _get_unqualified_subjects(embeddings), get_column(embeddings, "dataset")
    return {
        "dataset": provenance.dataset,
        "subjects": get_nonempty_labels(embeddings["subject"]),
        "datasets": {name: get_nonempty_labels(subjects[datasets == name]) for name in np.unique(datasets).tolist()},
        "digests": get_column(embeddings, "source_digest")[used_indices].tolist(),
        "origin": provenance.origin,
        "preparation": provenance.preparation,
    }


def find_fitting_subjects(fitted_on: dict[str, Any], embeddings: xr.DataArray) -> list[str]:
    """Return the subjects of ``embeddings`` that are also in ``fitted_on``. Format 1 has only its first two keys."""
    subjects, datasets = _get_unqualified_subjects(embeddings), get_column(embeddings, "dataset")
    digests = set(fitted_on.get("digests", []))
    is_shared = np.array([digest in digests for digest in get_column(embeddings, "source_digest").tolist()])
    for dataset, names in fitted_on.get("datasets", {fitted_on["dataset"]: fitted_on["subjects"]}).items():
        is_shared |= (datasets == dataset) & np.isin(subjects, names)
    return get_nonempty_labels(get_column(embeddings, "subject")[is_shared])


@dataclass(frozen=True, eq=False, repr=False)
class Rejector(Summarised):
    """Decides whether the nearest subject of a search is the probe's. ``wb.openset.fit`` returns one.

    A method is a subclass that implements ``learn`` and ``opinion``.

    Parameters
    ----------
    method
        The method's name, as given to ``wb.openset.fit``.
    state
        The tensors that ``learn`` returned: a fixed threshold ``cut``, or score histograms if ``calibrated``.
    metric
        The learnt metric, or None.
    source, fitted_on
        The model and the data that it was fitted on.
    stranger_rate, false_accept_rate
        The operating point.
    collapsed
        Whether it rejects most correct matches.
    warning
        Its caveats, one on each line.

    Examples
    --------
    >>> wb.openset.starter().method
    'evidential'
    """

    inline_option: ClassVar[str | None] = None  # the keyword of ``learn`` that "method:value" sets
    calibrated: ClassVar[bool] = False
    learns_metric: ClassVar[bool] = False  # by default
    supports_metric: ClassVar[bool] = True

    method: str
    state: State
    metric: Metric | None
    source: dict[str, Any]
    fitted_on: dict[str, Any] = field(default_factory=lambda: {"dataset": "", "subjects": []})
    stranger_rate: StrangerRate = None
    false_accept_rate: float | None = None
    collapsed: bool = False
    warning: str = ""

    @classmethod
    def learn(
        cls, data: CalibrationSet, held_out: list[CalibrationSet], rng: np.random.Generator, *args: Any, **options: Any
    ) -> State:
        """Fit the method. Subclasses implement this, and their further keywords become options of ``fit``.

        Parameters
        ----------
        data
            The fitting embeddings, before any metric.
        held_out
            Folds of ``data`` in the space that searches use, each under a metric fitted without its subjects.
        rng
            The source of randomness.

        Returns
        -------
        The rejector's ``state``.

        Examples
        --------
        >>> wb.openset.METHODS["none"].learn(None, [], None)
        {'cut': tensor(-inf)}
        """
        raise NotImplementedError

    def opinion(self, result: SearchResult, probes: Tensor, entries: Tensor) -> MatchScores:
        """Score searches. Subclasses implement this.

        Parameters
        ----------
        result
            Each search's nearest entry, its distance and the distances to its cohort.
        probes, entries
            The embeddings that ``result`` indexes, before any metric.

        Returns
        -------
        A score for each search, which is accepted if it exceeds the threshold; and optionally its masses.

        Examples
        --------
        >>> from workbench.openset.rejector import MatchScores
        >>> class Margin(wb.openset.Rejector):
        ...     def opinion(self, result, probes, entries):
        ...         return MatchScores(result.context[:, 1] - result.distance)
        """
        raise NotImplementedError

    def with_settings(self, *, stranger_rate: StrangerRate = None, false_accept_rate: float | None = None) -> Self:
        """Change the operating point, without refitting.

        Parameters
        ----------
        stranger_rate
            Maximise the expected accuracy at this fraction of strangers (default 0.3). ``"auto"`` estimates it.
        false_accept_rate
            Accept about this fraction of strangers.

        Returns
        -------
        A copy of the rejector.

        Examples
        --------
        >>> wb.openset.starter().with_settings(false_accept_rate=0.05).false_accept_rate
        0.05
        """
        settings = f"stranger_rate={stranger_rate!r} and false_accept_rate={false_accept_rate!r}"
        if stranger_rate is not None and false_accept_rate is not None:
            raise WorkbenchError(f"{settings} each set the operating point. Pass one of them, not both.")
        if not self.calibrated and (stranger_rate, false_accept_rate) != (None, None):
            raise WorkbenchError(
                f"method={self.method!r} has a fixed rule, so it cannot take {settings}. "
                "Use method='evidential' or 'threshold'."
            )
        if stranger_rate not in (None, "auto"):
            stranger_rate = validate_fraction("stranger_rate", stranger_rate)
        if false_accept_rate is not None:
            false_accept_rate = validate_fraction("false_accept_rate", false_accept_rate)
        return replace(self, stranger_rate=stranger_rate, false_accept_rate=false_accept_rate)

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write the rejector, including the fitting subjects' names, for ``wb.load``.

        Parameters
        ----------
        path
            The file, usually ending in .safetensors.
        overwrite
            Whether to replace an existing file.

        Returns
        -------
        The path of the file.

        Examples
        --------
        >>> wb.load(wb.openset.starter().save("rejector.safetensors")).method
        'evidential'
        """
        return write_bytes(path, pack_tensors("rejector", *self.serialize()), overwrite=overwrite)

    def serialize(self) -> tuple[dict[str, Any], State]:
        """Return the JSON header and the tensors that ``restore_rejector`` reads."""
        groups = {"state": self.state, "metric": self.metric or {}}
        tensors = {f"{group}.{name}": tensor for group, members in groups.items() for name, tensor in members.items()}
        return {name: getattr(self, name) for name in HEADER_FIELDS}, tensors

    def transform(self, embeddings: Tensor) -> Tensor:
        """Map embeddings to the space in which this rejector's searches measure distances."""
        return embeddings if self.metric is None else apply_metric(self.metric, embeddings)

    def decide(self, scores: MatchScores, size: GallerySize, correction: SizeCorrection | None = None) -> Decision:
        """Apply the operating point to the ``scores`` of searches in a gallery of ``size``."""
        score, masses = scores
        if not self.calibrated:
            threshold = float(self.state["cut"])
            masses = convert_probability_to_masses((score > threshold).float()) if masses is None else masses
            return Decision(score > threshold, masses, threshold, None)
        calibration = Calibration(self.state, size)
        rate = DEFAULT_STRANGER_RATE if self.stranger_rate is None else self.stranger_rate
        rate = calibration.estimate_stranger_rate(score) if isinstance(rate, str) else rate
        if self.false_accept_rate is None:
            threshold = calibration.find_accuracy_threshold(rate)
        else:
            threshold = calibration.find_fpir_threshold(self.false_accept_rate)
        threshold = correction.adjust_threshold(threshold) if correction else threshold
        if masses is None:
            masses = convert_probability_to_masses(calibration.compute_match_probability(score, rate))
        return Decision(score > threshold, masses, threshold, rate)

    def list_caveats(self, probes: xr.DataArray) -> list[str]:
        """Return the caveats of this rejector's decisions on ``probes``."""
        caveats, provenance = self.warning.splitlines(), get_provenance(probes)
        if subjects := find_fitting_subjects(self.fitted_on, probes):
            caveats.append(f"the rejector was fitted on {len(subjects)} of these subjects, so it looks too accurate")
        if self.fitted_on.get("origin") == "synthetic" and provenance.origin != "synthetic":
            caveats.append("the rejector was fitted on synthetic data, so its rates may not hold")
        preparation = self.fitted_on.get("preparation")
        if preparation and provenance.preparation and preparation != provenance.preparation:
            caveats.append(f"the rejector was fitted on walks prepared with {preparation}")
        return caveats

    def summary(self) -> dict[str, object]:
        """Return the rows that a notebook displays."""
        rate = DEFAULT_STRANGER_RATE if self.stranger_rate is None else self.stranger_rate
        if not self.calibrated:
            operating_point = "the method's fixed rule"
        elif self.false_accept_rate is not None:
            operating_point = f"{self.false_accept_rate:.1%} of strangers accepted"
        elif isinstance(rate, str):
            operating_point = "the stranger rate is estimated from each batch of probes"
        else:
            operating_point = f"best accuracy with {rate:.0%} strangers"
        dataset = self.fitted_on["dataset"] or "imported features"
        rows = {
            "method": self.method,
            "operating point": operating_point,
            "metric": "the model's own" if self.metric is None else "learnt from the fitting subjects",
            "model": self.source.get("model"),
            "fitted on": f"{len(self.fitted_on['subjects']):,} subjects of {dataset}",
            "warning": "; ".join(self.warning.splitlines()),
        }
        return {name: value for name, value in rows.items() if value}
