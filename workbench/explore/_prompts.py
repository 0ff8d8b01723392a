"""The prompt selection explorer."""

from functools import cache

import plotly.graph_objects as go

from workbench import plot
from workbench.analysis.subsets import limit_subjects
from workbench.analysis.trace import Trace
from workbench.explore.base import Explorer, get_clips, validate_trace
from workbench.explore.controls import Options, control, create_k_control, format_none_as
from workbench.explore.view import Points

MAX_CLIP_COUNT = 4


class Prompts(Explorer):
    """Histograms of the selected prompts, and their mutual information with a label. Click a bar for its walks.

    Parameters
    ----------
    trace
        The result of ``wb.trace``.

    Attributes
    ----------
    k, part, by, prompt
        The controls.

    Examples
    --------
    >>> trace = wb.trace("starter", wb.data.demo()[:3])
    >>> explorer = wb.explore.prompts(trace)
    >>> explorer.prompt = int(trace.prompts()["chosen"][0, explorer.part, 0])
    >>> trace.index["sequence"].values[0] in explorer.selection
    True
    """

    k = create_k_control()

    @control("part", slider=True)
    def part(self) -> Options:
        return Options(range(self._sizes["part"]), self._sizes["part"] // 2)

    @control("by")
    def by(self) -> Options:
        labels = [name for name in ("view", "condition", "subject") if len(set(self.trace.index[name].values)) > 1]
        return Options([*labels, "part"], labels[0] if labels else "part")

    @control("prompt", formatter=format_none_as("none"))
    def prompt(self) -> Options:
        return Options([None, *range(self._sizes["prompt"])], None)

    def __init__(self, trace: Trace) -> None:
        self.trace = validate_trace(trace)
        self._subset = limit_subjects(trace)  # prompt_information also runs an untrained network on each sequence
        self._get_prompts = cache(lambda k: trace.prompts(k=k))
        self._sizes = self._get_prompts(trace.model.k).sizes
        super().__init__()
        self._add_figure("histograms", self._draw_histograms, width=480, click=self._on_click)
        self._add_figure("information", self._draw_information, width=320)
        self._add_figure("walks", self._draw_clips)

    @property
    def selection(self) -> list[str]:
        """The names of the sequences that select ``prompt`` in ``part``, by decreasing similarity to its key."""
        if self.prompt is None:
            return []
        prompts = self._get_prompts(self.k)
        used, similarity = (prompts[name].values[:, self.part, self.prompt] for name in ("used", "similarity"))
        return prompts["sequence"].values[used][(-similarity[used]).argsort()].tolist()

    def _format_status(self) -> str:
        if len(self._subset) == len(self.trace):
            return ""
        return f"Information is measured on {len(self._subset.subjects)} of the {len(self.trace.subjects)} people."

    def _on_click(self, points: Points) -> None:
        self.prompt = int(points[0]["x"])

    def _draw_histograms(self) -> go.Figure:
        return plot.prompts(self._get_prompts(self.k), by=self.by, part=self.part, selected=self.prompt)

    def _draw_information(self) -> go.Figure | None:
        if self.by == "part":
            return None
        return plot.prompt_information(self._subset.prompt_information(by=self.by, k=self.k))

    def _draw_clips(self) -> go.Figure | None:
        if self.prompt is None:
            return None
        names = self.selection
        title = f"{len(names)} walks choose prompt {self.prompt} of part {self.part}"
        return plot.walks(get_clips(self.trace.walks, names[:MAX_CLIP_COUNT]), title=title)
