"""The attribution explorer."""

from functools import lru_cache

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from workbench import plot
from workbench.analysis.attribution import METHODS, TARGETS, explain
from workbench.core.errors import WorkbenchError
from workbench.core.files import PathLike
from workbench.core.provenance import ResultType, get_provenance
from workbench.data.walks import Walks
from workbench.explore.base import Explorer, get_clips
from workbench.explore.controls import Options, control, get_sequence_options
from workbench.models.model import Model
from workbench.models.serialization import resolve_model
from workbench.openset.gallery import Gallery
from workbench.retrieval.inference import validate_walks

MAX_FRAME_COUNT = 60


class Why(Explorer):
    """The attribution of a probe's distance to another sequence, or of its match in a gallery.

    Parameters
    ----------
    model
        A model, its name or its path.
    walks
        The sequences to choose from.
    gallery
        A gallery of this model's embeddings, which is then searched for the match.

    Attributes
    ----------
    probe, method, start
        The controls. There is also ``match`` without a gallery, and ``target`` with one.

    Examples
    --------
    >>> explorer = wb.explore.why("gei", wb.data.demo()[:3])
    >>> explorer.match = 2
    >>> explorer.attribution.dims
    ('frame', 'height', 'width')
    """

    @control("probe")
    def probe(self) -> Options:
        enrolled_names = list[str]() if self.gallery is None else self.gallery.entries["sequence"].values
        is_enrolled = np.isin(self.walks.index["sequence"].values, enrolled_names)
        return get_sequence_options(self.walks.index, int(is_enrolled.argmin()))

    @control("match")
    def match(self) -> Options | None:
        return get_sequence_options(self.walks.index, 1) if self.gallery is None else None

    @control("explain")
    def target(self) -> Options | None:
        return None if self.gallery is None else Options(TARGETS, "distance")

    @control("method")
    def method(self) -> Options:
        return Options(METHODS, METHODS[0])

    @control("from frame", slider=True)
    def start(self) -> Options:
        return Options(range(min(self._get_frame_count(), MAX_FRAME_COUNT)), 0)

    def __init__(self, model: Model | PathLike, walks: Walks, *, gallery: Gallery | None = None) -> None:
        validate_walks(walks)
        if gallery is None and len(walks) < 2:
            raise WorkbenchError(f"walks has {len(walks)} sequence, but a match needs 2. Pass more, or gallery=.")
        self.model, self.walks, self.gallery = resolve_model(model), walks, gallery
        self._get_attribution = lru_cache(16)(self._compute_attribution)
        super().__init__()
        self._add_figure("silhouettes", lambda: plot.why(self.attribution, start=self.start), width=900)
        self._add_figure("body parts", lambda: plot.why_by(self.attribution), width=260)
        self._add_figure("frames", lambda: plot.why_by(self.attribution, by="frame"), width=280)
        self._add_figure("walks", self._draw_clips, width=380)

    @property
    def attribution(self) -> xr.DataArray:
        """The result of ``wb.explain`` that is shown."""
        match, target = (self.match, None) if self.gallery is None else (None, self.target)
        return self._get_attribution(self.probe, match, target, self.method)

    def _compute_attribution(self, probe: str, match: str | None, target: str | None, method: str) -> xr.DataArray:
        reference = self.walks[str(match)] if self.gallery is None else self.gallery
        attribution = explain(self.model, self.walks[probe][:MAX_FRAME_COUNT], reference, method=method, target=target)
        provenance = get_provenance(attribution).replace(origin=get_provenance(self.walks.index).origin)
        return provenance.attach(attribution, ResultType.ATTRIBUTION)

    def _get_frame_count(self) -> int:
        return int(self.walks.index["frames"].sel(sequence=self.probe))

    def _format_status(self) -> str:
        is_truncated = self._get_frame_count() > MAX_FRAME_COUNT
        return f"The probe's first {MAX_FRAME_COUNT} frames are explained." if is_truncated else ""

    def _draw_clips(self) -> go.Figure:
        match = self.match if self.gallery is None else self.attribution.attrs["entry"]
        return plot.walks(get_clips(self.walks, [self.probe, match]), title="The probe, then its match")
