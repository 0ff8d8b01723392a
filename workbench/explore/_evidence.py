"""The evidence explorer and the Dirichlet playground."""

from functools import lru_cache, partial
from numbers import Real
from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from workbench import openset, plot
from workbench.core.errors import WorkbenchError
from workbench.core.labels import get_sequence_index
from workbench.core.provenance import ResultType
from workbench.core.validation import validate_fraction
from workbench.data.walks import Walks
from workbench.explore._strangers import RefittingExplorer, Source
from workbench.explore.base import Explorer, format_caveats, get_clips
from workbench.explore.controls import Control, Options, control, format_percent, get_sequence_options
from workbench.explore.view import Points
from workbench.plot import theme

FALSE_ACCEPT_RATES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, None)
EVIDENCE_VALUES = (0, 0.5, 1, 2, 3, 5, 8, 12, 20, 30, 50, 100)
KL_WEIGHTS = tuple(tenths / 10 for tenths in range(11))


class Evidence(RefittingExplorer):
    """The simplex of match, mismatch and uncertainty. Click a probe for its density and its nearest entry.

    Parameters
    ----------
    source
        The result of ``gallery.identify``; a gallery; or the embeddings or trace to fit a rejector on.
    test_on
        The probes of a gallery; or test embeddings or a test trace, of whose subjects 70% are enrolled.
    walks
        The source of the clips. A trace supplies its own.
    method
        The method of ``wb.openset.fit``, if a rejector is fitted here.

    Attributes
    ----------
    probe, false_accept_rate
        The controls. The second needs a calibrated rejector. Two traces add ``window`` and ``k``.
    gallery, answers
        The gallery that was searched, and the answers that are shown.

    Examples
    --------
    >>> walks = wb.data.demo().sel(subject=["001", "002", "003"], view="090")
    >>> enrolled, probes = wb.openset.leave_out(wb.embed("starter", walks), subject="003")
    >>> explorer = wb.explore.evidence(wb.Gallery(enrolled, wb.openset.starter()), probes, walks=walks)
    >>> explorer.probe, explorer.false_accept_rate = 2, 0.1
    >>> list(explorer.figures)
    ['simplex', 'density', 'walks']
    """

    @control("false accepts", slider=True, formatter=format_percent)
    def false_accept_rate(self) -> Options | None:
        if self.gallery is None or not self.gallery.rejector.calibrated:
            return None
        return Options(
            FALSE_ACCEPT_RATES,
            self.gallery.rejector.false_accept_rate,
            lambda rate: None if rate is None else validate_fraction("false_accept_rate", rate),
        )

    @control("probe")
    def probe(self) -> Options:
        return get_sequence_options(self._get_search()[1])

    def __init__(
        self,
        source: xr.Dataset | openset.Gallery | Source,
        test_on: Any = None,
        *,
        walks: Walks | None = None,
        method: str = "evidential",
    ) -> None:
        @lru_cache(1)
        def search(**settings: Any) -> tuple[openset.Gallery | None, xr.Dataset]:
            if isinstance(source, xr.Dataset):
                return None, theme.get_single_run(source, ResultType.ANSWERS)
            if isinstance(source, openset.Gallery):
                return source, source.identify(test_on)
            fit_embeddings, test_embeddings = self._embed_sources(**settings)
            enrolled, probes = openset.leave_out(test_embeddings)
            gallery = openset.Gallery(enrolled, openset.fit(fit_embeddings, method=method))
            return gallery, gallery.identify(probes)

        @lru_cache(1)
        def rejudge(rate: float | None, **settings: Any) -> xr.Dataset:
            gallery, answers = search(**settings)
            if gallery is None or rate == gallery.rejector.false_accept_rate:
                return answers
            return gallery.rejudge(answers, false_accept_rate=rate)

        if not isinstance(source, xr.Dataset | openset.Gallery):
            self._set_sources(source, test_on)
        self.walks = self.trace.walks if walks is None and self.trace is not None else walks
        self._search, self._rejudge = search, rejudge
        super().__init__()
        self._add_figure("simplex", self._draw_simplex, width=460, click=self._on_click)
        self._add_figure("density", self._draw_density, width=340)
        self._add_figure("walks", self._draw_clips, width=600)

    def _get_search(self) -> tuple[openset.Gallery | None, xr.Dataset]:
        return self._search(**self._get_settings())

    @property
    def gallery(self) -> openset.Gallery | None:
        """The gallery that was searched, or None if the explorer was given answers."""
        return self._get_search()[0]

    @property
    def answers(self) -> xr.Dataset:
        """The answers at the current ``false_accept_rate``."""
        return self._rejudge(getattr(self, "false_accept_rate", None), **self._get_settings())

    def _get_probe_row(self, answers: xr.Dataset) -> dict[str, Any]:
        index = get_sequence_index(answers, self.probe)
        return {str(name): column.values[index] for name, column in answers.data_vars.items()}

    def _format_status(self) -> str:
        # Count subjects as well as probes: among few subjects, one look-alike decides the rate.
        is_non_mated = self.answers["outcome"].values == "stranger"
        subjects, accepted = (self.answers[name].values[is_non_mated] for name in ("subject", "accepted"))
        status = ""
        if len(subjects):
            status = (
                f"Accepted here: {accepted.mean():.0%} of strangers' walks, "
                f"from {len(set(subjects[accepted]))} of the {len(set(subjects))} strangers. "
            )
        return status + format_caveats(self.answers)

    def _on_click(self, points: Points) -> None:
        self.probe = int(points[0]["datum"])

    def _draw_simplex(self) -> go.Figure:
        return plot.evidence(self.answers, selected=self.probe)

    def _draw_density(self) -> go.Figure | None:
        row = self._get_probe_row(self._get_search()[1])  # evidence does not depend on the operating point
        if not row["uncertainty"] > 0:
            return None
        return plot.dirichlet([2 * row[mass] / row["uncertainty"] for mass in ("match", "mismatch")])

    def _draw_clips(self) -> go.Figure | None:
        row = self._get_probe_row(self.answers)
        clips = get_clips(self.walks, [self.probe, str(row["entry"])])
        decision = "Accepted as" if row["accepted"] else "Rejected; nearest is"
        title = f"{decision} {row['nearest']} ({row['outcome'] or 'unlabelled'}): the probe, then its nearest entry"
        return plot.walks(clips, title=title) if clips else None


def _validate_non_negative(parameter_name: str, value: Any) -> Any:
    if not isinstance(value, Real) or not 0 <= float(value) < np.inf:
        raise WorkbenchError(f"{parameter_name}={value!r} is out of range. Use a finite number of at least 0.")
    return value


def _create_evidence_control(class_number: int, default: float) -> Control:
    options = Options(EVIDENCE_VALUES, default, partial(_validate_non_negative, f"e{class_number}"))
    return Control(lambda _: options, f"evidence {class_number}", slider=True)


class Playground(Explorer):
    """The Dirichlet density and the evidential loss of evidence that you set.

    Parameters
    ----------
    classes
        The number of classes, 2 or 3.

    Attributes
    ----------
    e1, e2, e3, kl_weight, classes, truth
        The controls. ``truth`` is the index of the true class.

    Examples
    --------
    >>> explorer = wb.explore.playground()
    >>> explorer.e1, explorer.e2 = 4, 1
    >>> explorer.figure.layout.title.text
    'Dirichlet(5, 2)'
    """

    e1, e2, e3 = _create_evidence_control(1, 8), _create_evidence_control(2, 2), _create_evidence_control(3, 1)

    @control("KL weight λ", slider=True)
    def kl_weight(self) -> Options:
        return Options(KL_WEIGHTS, 1.0, partial(_validate_non_negative, "kl_weight"))

    @control("classes")
    def classes(self) -> Options:
        return Options((2, 3), 2)

    @control("true class", formatter=lambda index: str(index + 1))
    def truth(self) -> Options:
        return Options(range(self.classes), 0)

    def __init__(self, classes: int = 2) -> None:
        super().__init__()
        self.classes = classes
        self._add_observer(lambda: setattr(self.controls["e3"].widget, "disabled", self.classes == 2))
        self._add_figure("density", lambda: plot.dirichlet(self.evidence))
        self._add_figure("loss", self._draw_loss, width=280)

    @property
    def evidence(self) -> list[float]:
        """The evidence for each class."""
        return [self.e1, self.e2, self.e3][: self.classes]

    def _draw_loss(self) -> go.Figure:
        return plot.evidence_loss(self.evidence, truth=self.truth, kl_weight=self.kl_weight)
