"""The attention explorer."""

from functools import lru_cache

import plotly.graph_objects as go
import traitlets
import xarray as xr

from workbench import plot
from workbench.analysis.trace import Trace
from workbench.core.validation import validate_integer
from workbench.explore.base import Explorer, get_clips, validate_trace
from workbench.explore.controls import (
    Options,
    State,
    control,
    create_k_control,
    create_window_control,
    format_none_as,
    get_sequence_options,
)
from workbench.explore.view import Points

MAX_FRAME_COUNT = 200


class Attention(Explorer):
    """One sequence's attention mask and weights.

    Parameters
    ----------
    trace
        The result of ``wb.trace``.

    Attributes
    ----------
    window, k, part, head, sequence
        The controls.
    pointer
        The (query, key) frame indices under the mouse.
    weights
        The result of ``trace.attention`` that is shown.

    Examples
    --------
    >>> explorer = wb.explore.attention(wb.trace("starter", wb.data.demo()[:1]))
    >>> explorer.window = 4
    >>> explorer.weights.attrs["window"]
    4
    """

    window, k = create_window_control(), create_k_control()
    pointer = State((0, 0))

    @control("part", slider=True)
    def part(self) -> Options:
        return Options(range(self._sizes["part"]), max(self._sizes["part"] - 2, 0))

    @control("head", formatter=format_none_as("all"))
    def head(self) -> Options:
        return Options([None, *range(self._sizes["head"])], None)

    @control("walk")
    def sequence(self) -> Options:
        return get_sequence_options(self.trace.index)

    def __init__(self, trace: Trace) -> None:
        self.trace = validate_trace(trace)
        truncated = trace.shortened(MAX_FRAME_COUNT)
        self._compute_weights = lru_cache(1)(lambda name, window, k: truncated.attention(name, window=window, k=k))
        first_name = str(trace.index["sequence"].values[0])
        self._sizes = self._compute_weights(first_name, trace.model.window, trace.model.k).sizes
        super().__init__()
        self._add_figure("attention", self._draw_weights, width=340, hover=self._on_hover)
        self._add_figure("mask", lambda: plot.mask(self.weights), width=300, hover=self._on_hover)
        self._add_figure("frames", self._draw_frames, width=220)
        self._add_figure("prompt share", lambda: plot.prompt_share(self.weights))
        self._add_figure("temporal shift", plot.temporal_shift)

    @property
    def weights(self) -> xr.DataArray:
        """The result of ``trace.attention`` for the current sequence, window and k."""
        return self._compute_weights(self.sequence, self.window, self.k)

    @traitlets.validate("pointer")
    def _validate_pointer(self, proposal: traitlets.Bunch) -> tuple[int, int]:
        last_frame = int(self.weights["key"][-1])
        query, key = (validate_integer("pointer", frame, 0, last_frame) for frame in proposal["value"])
        return query, key

    @traitlets.observe("sequence")
    def _reset_pointer(self, _: traitlets.Bunch) -> None:
        if self.pointer != (0, 0):
            self.pointer = (0, 0)

    def _format_status(self) -> str:
        is_truncated = self.trace.frames.max() > MAX_FRAME_COUNT
        return f"The first {MAX_FRAME_COUNT} frames of longer walks are shown." if is_truncated else ""

    def _on_hover(self, points: Points) -> None:
        query, key = round(points[0]["y"]), round(points[0]["x"])
        if min(query, key) >= 0:  # prompts have negative indices
            self.pointer = query, key

    def _draw_weights(self) -> go.Figure:
        return plot.attention(self.weights, part=self.part, head=self.head)

    def _draw_frames(self) -> go.Figure | None:
        clip = get_clips(self.trace.walks, [self.sequence]).get(self.sequence)
        query, key = self.pointer
        return None if clip is None else plot.walks(clip, frames=self.pointer, title=f"Frame {query} sees frame {key}")
