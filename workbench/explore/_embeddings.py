"""The embeddings explorer."""

from contextlib import suppress
from functools import cache

import plotly.graph_objects as go
import traitlets
import xarray as xr

from workbench import plot
from workbench.analysis.projection import project
from workbench.analysis.trace import Trace
from workbench.core.errors import WorkbenchError
from workbench.core.labels import INTERNAL_COORDINATES, get_sequence_index
from workbench.data.walks import Walks
from workbench.explore.base import Explorer, get_clips
from workbench.explore.controls import Options, State, control, format_none_as
from workbench.explore.view import Points
from workbench.retrieval.embeddings import validate_embeddings
from workbench.retrieval.evaluation import evaluate

MAX_CLIP_COUNT = 6
MAX_POINT_COUNT = 5000


class Embeddings(Explorer):
    """A PCA or UMAP projection, beside the scores by view and by rank. Lasso or click points to see their clips.

    Parameters
    ----------
    embeddings
        The result of ``wb.embed``, or a trace.
    walks
        The source of the clips. A trace supplies its own.
    answers
        The result of ``gallery.identify``, which adds colouring by uncertainty and match.

    Attributes
    ----------
    by, method, condition
        The controls.
    selection
        The names of the selected sequences. Assign names or indices.
    scores
        The result of ``wb.evaluate``, or None if the embeddings cannot be scored.

    Examples
    --------
    >>> walks = wb.data.demo().sel(subject=["001", "002"], view="090")
    >>> explorer = wb.explore.embeddings(wb.embed("gei", walks), walks=walks)
    >>> explorer.by, explorer.selection = "condition", [0, 1]
    >>> len(explorer.selection)
    2
    """

    selection = State()

    @control("colour by")
    def by(self) -> Options:
        labels = [str(name) for name, label in self._points.coords.items() if label.dims == ("sequence",)]
        return Options([name for name in labels if name not in ("sequence", *INTERNAL_COORDINATES)], "subject")

    @control("projection", formatter=str.upper)
    def method(self) -> Options:
        return Options(("pca", "umap"), "pca")

    @control("scores of", formatter=format_none_as("all conditions"))
    def condition(self) -> Options:
        conditions = [] if self.scores is None else self.scores["condition"].values.tolist()
        return Options([None, *filter(None, conditions)], None)

    def __init__(
        self, embeddings: xr.DataArray | Trace, *, walks: Walks | None = None, answers: xr.Dataset | None = None
    ) -> None:
        if isinstance(embeddings, Trace):
            embeddings, walks = embeddings.embed(), walks or embeddings.walks
        embeddings = validate_embeddings(embeddings)
        self.walks, self.scores = walks, None
        with suppress(WorkbenchError):  # unlabelled sequences can be projected, but not scored
            self.scores = evaluate(embeddings)
        if answers is not None:
            masses = answers[["uncertainty", "match"]].reindex(sequence=embeddings["sequence"].values)
            embeddings = embeddings.assign_coords({name: ("sequence", mass.values) for name, mass in masses.items()})
        self._points, self._sequence_count = embeddings[:MAX_POINT_COUNT], len(embeddings)
        self._project = cache(lambda method: project(self._points, method=method))
        super().__init__()
        self._add_figure("projection", self._draw_projection, width=520, select=self._on_select, click=self._on_select)
        self._add_figure("walks", self._draw_clips, width=380)
        if (scores := self.scores) is not None:
            self._add_figure("views", lambda: plot.views(scores, condition=self.condition))
            self._add_figure("cmc", lambda: plot.cmc(scores))

    @traitlets.validate("selection")
    def _validate_selection(self, proposal: traitlets.Bunch) -> list[str]:
        names = self._points["sequence"].values
        return [str(names[get_sequence_index(self._points, key)]) for key in proposal["value"]]

    @traitlets.default("selection")
    def _get_default_selection(self) -> list[str]:
        return []

    def _format_status(self) -> str:
        if self._sequence_count <= MAX_POINT_COUNT:
            return ""
        return f"The first {MAX_POINT_COUNT:,} of {self._sequence_count:,} walks are drawn; all are scored."

    def _on_select(self, points: Points) -> None:
        self.selection = [int(point["datum"]) for point in points]

    def _draw_projection(self) -> go.Figure:
        return plot.embeddings(self._project(self.method), by=self.by)

    def _draw_clips(self) -> go.Figure | None:
        if self.walks is None:
            return None
        title = f"{len(self.selection)} selected" if self.selection else "Lasso or click points to see their walks"
        names = self.selection[:MAX_CLIP_COUNT] or self._points["sequence"].values[:2].tolist()
        return plot.walks(get_clips(self.walks, names), title=title)
