"""The base class of explorers: controls are traits, and a figure is redrawn when a trait that it read changes."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from html import escape
from typing import Any

import ipywidgets
import numpy as np
import plotly.graph_objects as go
import traitlets
import xarray as xr

from workbench.analysis.trace import Trace
from workbench.core.errors import WorkbenchError
from workbench.core.provenance import get_provenance
from workbench.core.validation import validate_type
from workbench.data.walks import Walks
from workbench.explore.controls import Control, ControlBinding
from workbench.explore.view import FigureView, Points
from workbench.plot.theme import VERMILION


@dataclass
class _Observer:
    """A function that is called again when one of the traits that it last read is assigned."""

    update: Callable[[], None]
    dependencies: set[str] = field(default_factory=set)
    is_stale: bool = True


def _format_html(text: str, style: str) -> str:
    return f'<div class="mathjax_ignore" style="line-height:1.4;{style}">{escape(text)}</div>' if text else ""


class Explorer(ipywidgets.VBox):
    """Figures with controls. Each control is a trait, which can be read, assigned, observed and linked.

    Attributes
    ----------
    controls
        The controls by name. Each has its ``widget`` and ``value``.
    note
        The status line.
    error
        The message of the last update's exception, or "". An assignment from Python also raises it.

    Examples
    --------
    >>> explorer = wb.explore.playground()
    >>> explorer.observe(lambda change: print(change.new), "e1")
    >>> explorer.e1 = 20
    20
    """

    note, error = traitlets.Unicode(), traitlets.Unicode()

    def __init__(self) -> None:
        self.controls: dict[str, ControlBinding] = {}
        self._figures: dict[str, go.Figure | None] = {}
        self._observers: list[_Observer] = []
        self._accessed_traits: set[str] = set()
        self._lock, self._is_refreshing = threading.RLock(), False
        self._toolbar, self._figure_box = (
            ipywidgets.HBox(layout={"flex_flow": "row wrap", "overflow": "hidden"}) for _ in range(2)
        )
        note_label, error_label = ipywidgets.HTML(), ipywidgets.HTML()
        super().__init__([self._toolbar, note_label, error_label, self._figure_box])
        traitlets.dlink((self, "note"), (note_label, "value"), partial(_format_html, style="opacity:.75"))
        error_style = f"color:{VERMILION};font-weight:bold"
        traitlets.dlink((self, "error"), (error_label, "value"), partial(_format_html, style=error_style))
        # In declaration order, which traits() does not keep: a control's options may read the controls above it.
        members = {name: member for base in reversed(type(self).__mro__) for name, member in vars(base).items()}
        for name, trait in members.items():
            if isinstance(trait, Control) and (options := trait.get_options(self)):
                self.controls[name] = ControlBinding(self, trait, options)
                self.controls[name].set(options.default)
        self._toolbar.children = [binding.widget for binding in self.controls.values()]
        for binding in self.controls.values():
            self._add_observer(binding.synchronize)
        self._add_observer(lambda: setattr(self, "note", self._format_status().strip()))

    @property
    def figure(self) -> go.Figure:
        """The main figure, as it is shown now."""
        return next(iter(self.figures.values()))

    @property
    def figures(self) -> dict[str, go.Figure]:
        """Every visible figure, by name."""
        return {name: figure for name, figure in self._figures.items() if figure is not None}

    def _format_status(self) -> str:
        """Return the status line. Subclasses override this."""
        return ""

    def _add_observer(self, update: Callable[[], None]) -> None:
        """Call ``update`` now, and again whenever a trait that it read is assigned."""
        self._observers.append(_Observer(update))
        self._refresh()

    def _add_figure(
        self, name: str, draw: Callable[[], go.Figure | None], *, width: int = 400, **handlers: Callable[[Points], None]
    ) -> None:
        """Show what ``draw`` returns; None hides the figure. ``handlers`` are ``click``, ``hover`` and ``select``."""
        view = FigureView(width, {event: partial(self._run_callback, handler) for event, handler in handlers.items()})

        def redraw() -> None:
            self._figures[name] = draw()
            view.show(self._figures[name])

        self._add_observer(redraw)
        self._figure_box.children = [*self._figure_box.children, view]

    def _add_button(self, label: str, action: Callable[[], object]) -> ipywidgets.Button:
        button = ipywidgets.Button(description=label, layout={"width": "max-content"})

        def on_click(_: object) -> None:
            button.description = f"{label} …"
            self._run_callback(action)
            button.description = label

        button.on_click(on_click)
        self._toolbar.children = [*self._toolbar.children, button]
        return button

    def _refresh(self, trait_name: str | None = None) -> None:
        """Update the observers that read ``trait_name``, and any that an earlier exception left stale."""
        with self._lock:
            for observer in self._observers:
                observer.is_stale |= trait_name in observer.dependencies
            if self._is_refreshing:  # an observer assigned the trait, and the loop below is already running
                return
            self._is_refreshing = True
            try:
                while stale := next((observer for observer in self._observers if observer.is_stale), None):
                    self._accessed_traits = set()
                    stale.update()
                    stale.dependencies, stale.is_stale = set(self._accessed_traits), False
                self.error = ""
            except Exception as error:
                self._set_error(error)
                raise
            finally:
                self._is_refreshing = False

    def _run_callback(self, callback: Callable[..., object], *arguments: Any) -> None:
        """Show an exception in the widget, because a frontend event has no cell to raise it in."""
        with self._lock:
            try:
                self.error = ""
                callback(*arguments)
            except Exception as error:
                self._set_error(error)

    def _set_error(self, error: Exception) -> None:
        self.error = str(error) if isinstance(error, WorkbenchError) else f"{type(error).__name__}: {error}"

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={binding.value!r}" for name, binding in self.controls.items())
        return f"{type(self).__name__}({settings})"


def validate_trace(trace: Trace) -> Trace:
    validate_type("trace", trace, Trace, "the result of wb.trace(model, walks)")
    return trace


def format_caveats(result: xr.Dataset) -> str:
    """Return the warnings of ``result`` as sentences, for a status line."""
    caveats = get_provenance(result).warning.splitlines()
    return " ".join(f"{caveat[0].upper()}{caveat[1:].rstrip('.')}." for caveat in caveats)


def get_clips(walks: Walks | None, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the clip of each of ``names`` that ``walks`` contains."""
    return {} if walks is None else {name: walks[name] for name in names if name in walks.index["sequence"].values}
