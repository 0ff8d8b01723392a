"""The walk browser."""

from functools import lru_cache
from operator import attrgetter

import ipywidgets
import numpy as np
import plotly.graph_objects as go

from workbench import plot
from workbench.core.errors import WorkbenchError
from workbench.core.labels import get_unique_labels, match_labels
from workbench.data.video.preview import PANEL_SIDE
from workbench.data.walks import Walks
from workbench.explore.base import Explorer
from workbench.explore.controls import Control, Options, control, format_none_as, get_sequence_options
from workbench.plot.theme import SEPARATOR
from workbench.retrieval.inference import validate_walks

FILTER_LABELS = ("subject", "view", "condition")
FRAME_INTERVAL_MS = 70


def _create_filter_control(label: str) -> Control:
    def get_options(explorer: "Browser") -> Options:
        return Options([None, *get_unique_labels(explorer.walks.index[label])], None)

    return Control(get_options, label, formatter=format_none_as("all"))


class _TrackPath(str):
    """A path of ``walks.previews``, with its menu label."""

    label: str


class Browser(Explorer):
    """Play a sequence, beside its gait energy image, the preparation report and, for videos, each track on its frames.

    Parameters
    ----------
    walks
        The sequences to browse.

    Attributes
    ----------
    subject, view, condition, sequence, frame
        The controls. Videos add ``crossing``, the track that is shown, whether it was kept or dropped.
        Selecting a sequence selects its track.

    Examples
    --------
    >>> explorer = wb.explore.walks(wb.data.demo())
    >>> explorer.subject, explorer.view = "002", "090"
    >>> explorer.sequence
    '002/...090'
    """

    subject, view, condition = map(_create_filter_control, FILTER_LABELS)

    @control("walk")
    def sequence(self) -> Options:
        filters = {label: value for label in FILTER_LABELS if (value := getattr(self, label)) is not None}
        names = self.walks.index["sequence"].values[match_labels(self.walks.index, filters)].tolist()
        if not names:
            raise WorkbenchError(f"No walk matches all of {filters}. Set one of these filters back to all (None).")
        return get_sequence_options(self.walks.index)._replace(values=names, default=names[0])

    @control("frame", slider=True)
    def frame(self) -> Options:
        return Options(range(len(self._get_clip())), 0)

    @control("track", formatter=attrgetter("label"))
    def crossing(self) -> Options | None:
        return Options(self._track_paths, self._track_paths[0]) if self._track_paths else None

    def __init__(self, walks: Walks) -> None:
        validate_walks(walks)
        self.walks, self._report = walks, walks.report
        dropped_paths = set(self._report["path"][self._report["action"] == "dropped"])
        self._track_paths = [_TrackPath(path) for path in walks.previews]
        for path in self._track_paths:
            path.label = f"{'Dropped' if path in dropped_paths else 'Kept'}: {path}"
        self._read_clip = lru_cache(1)(walks.__getitem__)
        super().__init__()
        player = ipywidgets.Play(interval=FRAME_INTERVAL_MS, repeat=True, show_repeat=False)
        player.observe(lambda change: self._run_callback(self._show_frame, change["new"]), "value")
        self._add_observer(lambda: setattr(player, "max", len(self._get_clip()) - 1))
        self._toolbar.children = [*self._toolbar.children, player]
        self._add_figure("frame", self._draw_frame, width=220)
        if self._track_paths:
            self._add_observer(self._select_track)
            self._add_figure("stages", self._draw_track, width=560)
        self._add_figure("energy image", lambda: plot.energy_image(self._get_clip()), width=220)
        self._add_figure("damage", lambda: plot.damage(self._report) if len(self._report) else None)
        if len(self._report):
            table = self._report.to_html(
                index=False, max_rows=200, classes=["tex2jax_ignore", "mathjax_ignore"], border=0, justify="left"
            )
            report = ipywidgets.Accordion([ipywidgets.HTML(table)], titles=["Damage report"], layout={"width": "100%"})
            self._figure_box.children = [*self._figure_box.children, report]

    def _get_clip(self) -> np.ndarray:
        return self._read_clip(self.sequence)

    def _show_frame(self, frame_index: int) -> None:
        self.frame = frame_index % len(self._get_clip())

    def _draw_frame(self) -> go.Figure:
        return plot.walks(self._get_clip(), frames=[self.frame], title=self.sequence)

    def _select_track(self) -> None:
        path = self.walks.index["path"].sel(sequence=self.sequence).item()
        if path in self._track_paths:
            self.crossing = path

    def _draw_track(self) -> go.Figure:
        reasons = self._report["reason"][self._report["path"] == self.crossing]
        preview = self.walks.preview(self.crossing)
        has_overlays = len(preview) > PANEL_SIDE  # a preview of release 0.1 has only the stages
        legend = ["usable masks are blue, and the others orange"] if has_overlays else []
        return plot.stages(preview, title=self.crossing.label, subtitle=SEPARATOR.join([*reasons, *legend]))
