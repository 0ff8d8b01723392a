"""The open-set benchmark explorer."""

from functools import lru_cache
from typing import Any

import plotly.graph_objects as go
import xarray as xr

from workbench import openset, plot
from workbench.analysis.trace import Trace
from workbench.core.errors import WorkbenchError
from workbench.core.provenance import ResultType
from workbench.explore.base import Explorer, format_caveats
from workbench.explore.controls import Options, control, create_k_control, create_window_control, format_percent
from workbench.plot import theme

DEFAULT_METHODS = ("none", "verification", "threshold", "evidential")
CURVES = ("operating point", "DET", "reliability", "risk-coverage")
Source = xr.DataArray | Trace


class RefittingExplorer(Explorer):
    """An explorer that fits rejectors. Given two traces, it has ``window`` and ``k``, and refits when they change."""

    window, k = create_window_control(), create_k_control()
    trace: Trace | None = None

    def __init__(self) -> None:
        super().__init__()
        for name in self._get_settings():
            self.controls[name].widget.continuous_update = False

    def _set_sources(self, fit_on: Source, test_on: Source | None) -> None:
        if test_on is None or isinstance(fit_on, Trace) != isinstance(test_on, Trace):
            raise WorkbenchError(
                f"source and test_on must both be embeddings or both be traces, not {type(fit_on).__name__} and "
                f"{type(test_on).__name__}. Alternatively, pass a finished result as source."
            )
        self._sources = fit_on, test_on
        self.trace = test_on if isinstance(test_on, Trace) else None

    def _get_settings(self) -> dict[str, Any]:
        return {} if self.trace is None else {"window": self.window, "k": self.k}

    def _embed_sources(self, **settings: Any) -> tuple[xr.DataArray, xr.DataArray]:
        fit_on, test_on = (
            source.embed(**settings) if isinstance(source, Trace) else source for source in self._sources
        )
        return fit_on, test_on


class Strangers(RefittingExplorer):
    """Open-set accuracy against the stranger rate, beside one curve at a selected rate and FPIR.

    Parameters
    ----------
    source
        The result of ``wb.openset.benchmark``, or the embeddings or trace to fit on.
    test_on
        The embeddings or trace to test on, if ``source`` is not a finished benchmark.
    **options
        Keywords of ``wb.openset.benchmark``.

    Attributes
    ----------
    rate, fpir, curve
        The controls. Two traces add ``window`` and ``k``.
    table
        The benchmark that is shown.

    Examples
    --------
    >>> fit_on, test_on = (wb.embed("gei", walks) for walks in wb.data.demo().sel(view="090").split())
    >>> explorer = wb.explore.strangers(fit_on, test_on, methods=["none", "verification"], rates=[0.2, 0.4])
    >>> explorer.rate, explorer.curve = 0.2, "DET"
    >>> explorer.figures["curve"].layout.title.text
    'Detection error trade-off'
    """

    @control("strangers", slider=True, formatter=format_percent)
    def rate(self) -> Options:
        rates = self.table["rate"].values.tolist()
        return Options(rates, rates[len(rates) // 2])

    @control("false accepts", slider=True, formatter=format_percent)
    def fpir(self) -> Options:
        fractions = (self.table["fpir"].values / 100).round(4).tolist()
        return Options(fractions, min(fractions, key=lambda fraction: abs(fraction - 0.05)))

    @control("curve")
    def curve(self) -> Options:
        return Options(CURVES, CURVES[0])

    def __init__(self, source: xr.Dataset | Source, test_on: Source | None = None, **options: Any) -> None:
        @lru_cache(1)
        def get_table(**settings: Any) -> xr.Dataset:
            if isinstance(source, xr.Dataset):
                return theme.get_single_run(source, ResultType.BENCHMARK)
            return openset.benchmark(*self._embed_sources(**settings), **{"methods": DEFAULT_METHODS, **options})

        if not isinstance(source, xr.Dataset):
            self._set_sources(source, test_on)
        self._get_table = get_table
        super().__init__()
        self._add_figure("accuracy", lambda: plot.strangers(self.table, rate=self.rate))
        self._add_figure("curve", self._draw_curve)

    @property
    def table(self) -> xr.Dataset:
        """The benchmark at the current window and k."""
        return self._get_table(**self._get_settings())

    def _format_status(self) -> str:
        accuracies = self.table["accuracy_at_fpir"].sel(rate=self.rate).sel(fpir=100 * self.fpir, method="nearest")
        by_method = accuracies.to_series().groupby("method", sort=False).first().drop("none", errors="ignore").dropna()
        scores = ", ".join(f"{method} {accuracy:.1f}%" for method, accuracy in by_method.items())
        status = f"Cut to accept {format_percent(self.fpir)} of these strangers: {scores}. " if scores else ""
        return status + format_caveats(self.table)

    def _draw_curve(self) -> go.Figure:
        match self.curve:
            case "operating point":
                return plot.operating_point(self.table, rate=self.rate, fpir=self.fpir)
            case "DET":
                return plot.det(self.table, rate=self.rate, fpir=self.fpir)
            case "reliability":
                return plot.reliability(self.table, rate=self.rate)
            case _:
                return plot.risk_coverage(self.table, rate=self.rate)
