"""A widget that shows one figure. Plotly's own sends 5 MB for each, and shows stale data after a page reload."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets
import plotly.graph_objects as go
import traitlets
from plotly.offline import get_plotlyjs

from workbench.plot.theme import CONFIG

Points = list[dict[str, Any]]  # each has x, y, its index in the trace, and datum, the first item of its custom data


@cache
def _get_library_widget() -> ipywidgets.Text:
    return ipywidgets.Text(f"const module = {{exports: {{}}}};\n{get_plotlyjs()}\n;export default module.exports;")


class FigureView(anywidget.AnyWidget):
    """The figure and plotly.js travel in plain widgets that are never displayed.

    An anywidget that takes two seconds to start, as on a busy page, drops every later message from the kernel.
    """

    _esm = Path(__file__).with_name("view.js").read_text(encoding="utf-8")
    library_id, spec_id = traitlets.Unicode().tag(sync=True), traitlets.Unicode().tag(sync=True)
    config = traitlets.Dict(CONFIG).tag(sync=True)
    events = traitlets.List(traitlets.Unicode()).tag(sync=True)

    def __init__(self, min_width: int, handlers: dict[str, Callable[[Points], None]]) -> None:
        if _get_library_widget().comm is None:  # the user closed all widgets
            _get_library_widget.cache_clear()
        self._spec = ipywidgets.Text()
        layout = {"flex": f"1 1 {min_width}px", "min_width": "0", "overflow": "hidden", "display": "none"}
        super().__init__(
            library_id=_get_library_widget().model_id, spec_id=self._spec.model_id, events=list(handlers), layout=layout
        )
        self.on_msg(lambda _, message, __: handlers[message["event"]](message["points"]))

    def show(self, figure: go.Figure | None) -> None:
        self._spec.value = "" if figure is None else figure.to_json(validate=False)
        self.layout.display = "none" if figure is None else "block"

    def __repr__(self) -> str:
        return "FigureView()"
