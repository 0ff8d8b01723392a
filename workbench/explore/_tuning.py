"""The explorer that tunes window and k."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import plotly.graph_objects as go
import traitlets
import xarray as xr

from workbench import plot
from workbench.analysis.subsets import drop_training_subjects, select_interactive_subset
from workbench.analysis.trace import Trace
from workbench.analysis.trace import trace as create_trace
from workbench.core.errors import WorkbenchError
from workbench.explore.base import Explorer, validate_trace
from workbench.explore.controls import State, create_k_control, create_window_control
from workbench.explore.view import Points
from workbench.retrieval.bootstrap import compute_paired_difference
from workbench.retrieval.evaluation import evaluate
from workbench.training.run import Run

GRID_WINDOWS, GRID_KS = (2, 4, 8, 16, 32, None), (0, 2, 4, 6, 12)
MAX_FRAME_COUNT = 60
MIN_REFIT_SUBJECT_COUNT = 4


class Comparison(NamedTuple):
    """The ``scores`` of one setting on ``trace``, paired with the trained setting's ``reference`` scores."""

    trace: Trace
    scores: xr.Dataset
    reference: xr.Dataset
    description: str = ""


class Tuning(Explorer):
    """Rank-1 as window and k change, paired with the trained setting.

    Parameters
    ----------
    trace
        A trace, of which the model's training subjects are left out; or a run, whose validation subjects are traced.
    refit_on
        The trace that ``refit`` trains the head on. By default it trains on half of the subjects and scores the rest.

    Attributes
    ----------
    window, k
        The controls.
    grid, lengths, refitted
        The results of ``whole_map``, ``by_length`` and ``refit``, which are also the buttons.

    Examples
    --------
    >>> explorer = wb.explore.tuning(wb.trace("starter", wb.data.demo().sel(subject=["001", "002"], view="090")))
    >>> explorer.window, explorer.k = 8, 4
    >>> explorer.scores.attrs["window"], explorer.scores.attrs["k"]
    (8, 4)
    """

    window, k = create_window_control(), create_k_control()
    grid, lengths = State(), State()
    _button_comparison = State()  # replaces the sliders' comparison until window or k changes

    def __init__(self, trace: Trace | Run, *, refit_on: Trace | None = None) -> None:
        if isinstance(trace, Run):
            if trace.validation is None:
                raise WorkbenchError("The run has no validation subjects. Pass wb.trace(run.model, validation_walks).")
            trace = create_trace(trace.model, trace.validation)
        self.trace, self._refit_on = drop_training_subjects(validate_trace(trace)), refit_on
        self._subset = select_interactive_subset(self.trace)
        reference = evaluate(self._subset.embed())
        example = self._subset[:1].shortened(MAX_FRAME_COUNT)

        @lru_cache(64)
        def compare_setting(window: int | None, k: int) -> Comparison:
            scores = compute_paired_difference(evaluate(self._subset.embed(window=window, k=k)), reference)
            return Comparison(self._subset, scores, reference)

        self._compare_setting = compare_setting
        get_weights = lru_cache(1)(lambda window, k: example.attention(0, window=window, k=k))
        super().__init__()
        self._add_button("Whole map", self.whole_map)
        self._add_button("By length", self.by_length)
        self._add_button("Refit head", self.refit)
        if len(self._subset) < len(self.trace):
            self._add_button("Score everything", self.score_everything)
        self._add_figure("rank-1", lambda: plot.setting(self.scores, self._get_comparison().reference), width=400)
        self._add_figure("mask", lambda: plot.mask(get_weights(self.window, self.k)), width=250)
        self._add_figure("attention", lambda: plot.attention(get_weights(self.window, self.k)), width=290)
        self._add_figure("map", self._draw_grid, click=self._on_click)
        self._add_figure("lengths", lambda: None if self.lengths is None else plot.lengths(self.lengths))

    @property
    def scores(self) -> xr.Dataset:
        """The scores that the main figure shows, with their paired ``difference`` from the trained setting."""
        return self._get_comparison().scores

    def _get_comparison(self) -> Comparison:
        return self._button_comparison or self._compare_setting(self.window, self.k)

    @traitlets.observe("window", "k")
    def _discard_button_results(self, _: traitlets.Bunch) -> None:
        if self._button_comparison is not None:
            self._button_comparison = None
        if self.lengths is not None:
            self.lengths = None

    def _format_status(self) -> str:
        trace, _, _, description = self._get_comparison()
        subset = "" if len(trace) == len(self.trace) else f"a subset of the {len(self.trace):,} walks: "
        status = f"{description}Scored on {subset}{len(trace):,} walks of {len(trace.subjects)} subjects"
        view_count = len(set(trace.index["view"].values))
        status += f", {view_count} views." if view_count > 1 else "."
        if "split" in trace.index and "test" in trace.index["split"].values:
            status += " These are test subjects: choose settings on validation subjects."
        return status

    def _show_comparison(self, trace: Trace, embeddings: xr.DataArray, description: str = "") -> xr.Dataset:
        reference = evaluate(trace.embed())
        self._button_comparison = Comparison(
            trace, compute_paired_difference(evaluate(embeddings), reference), reference, description
        )
        return self.scores

    def score_everything(self) -> xr.Dataset:
        """Score the current setting on the whole trace, where the sliders use a subset.

        Returns
        -------
        The new ``scores``.

        Examples
        --------
        >>> explorer = wb.explore.tuning(wb.trace("starter", wb.data.demo().sel(subject=["001", "002"], view="090")))
        >>> float(explorer.score_everything()["difference"])
        0.0
        """
        return self._show_comparison(self.trace, self.trace.embed(window=self.window, k=self.k))

    def refit(self) -> xr.Dataset:
        """Retrain the head at the current setting. ``refitted`` is then a trace whose ``model`` can be saved.

        Returns
        -------
        The new ``scores``, on subjects that the head was not trained on.

        Examples
        --------
        >>> wb.explore.tuning(wb.trace("starter", wb.data.demo())).refit().attrs["level"]  # doctest: +SKIP
        'head refitted'
        """
        train_trace, test_trace = self._refit_on, self._subset
        if train_trace is None:
            if (subject_count := len(test_trace.subjects)) < MIN_REFIT_SUBJECT_COUNT:
                raise WorkbenchError(
                    f"refit needs at least {MIN_REFIT_SUBJECT_COUNT} subjects to split, but the trace has "
                    f"{subject_count}. Pass refit_on=wb.trace(model, train)."
                )
            train_mask = np.isin(test_trace.index["subject"].values, test_trace.subjects[::2])
            train_trace, test_trace = test_trace[train_mask], test_trace[~train_mask]
        self.refitted = test_trace.refit(window=self.window, k=self.k, on=train_trace)
        description = f"Head refitted on {len(train_trace.subjects)} other subjects. "
        return self._show_comparison(test_trace, self.refitted.embed(), description)

    def whole_map(self) -> xr.Dataset:
        """Score a grid of windows and k, and show it as a map.

        Returns
        -------
        The result of ``trace.sweep``, which is also ``grid``.

        Examples
        --------
        >>> explorer = wb.explore.tuning(wb.trace("starter", wb.data.demo().sel(subject=["001", "002"], view="090")))
        >>> explorer.whole_map()["headline"].dims
        ('window', 'k')
        """
        model = self.trace.model
        windows = sorted({*GRID_WINDOWS, model.window}, key=lambda window: window or np.inf)
        ks = sorted(k for k in {*GRID_KS, model.settings["k"]} if k <= model.settings["pool_size"])
        self.grid = self._subset.sweep(window=windows, k=ks)
        return self.grid

    def by_length(self) -> xr.Dataset:
        """Score the current setting on truncated clips. The figure is hidden when window or k changes.

        Returns
        -------
        The result of ``trace.by_length``, which is also ``lengths``.

        Examples
        --------
        >>> explorer = wb.explore.tuning(wb.trace("starter", wb.data.demo().sel(subject=["001", "002"], view="090")))
        >>> explorer.by_length()["headline"].dims
        ('mask', 'frames')
        """
        self.lengths = self._subset.by_length(window=self.window, k=self.k)
        return self.lengths

    def _draw_grid(self) -> go.Figure | None:
        return None if self.grid is None else plot.tuning(self.grid, window=self.window, k=self.k)

    def _on_click(self, points: Points) -> None:
        window = self.grid["window"].values[points[0]["index"][1]]
        self.window, self.k = None if np.isinf(window) else int(window), int(points[0]["y"])
