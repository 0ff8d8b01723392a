"""Traits that explorers declare, and the widgets that show them."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import ipywidgets
import numpy as np
import traitlets
import xarray as xr

from workbench.core.errors import WorkbenchError, format_items
from workbench.core.labels import get_sequence_index

if TYPE_CHECKING:
    from workbench.explore.base import Explorer

WINDOWS = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, None)
MAX_MENU_SIZE = 500


class Options(NamedTuple):
    """The values that a control lists. With a ``validator``, Python may also assign any value that it returns."""

    values: Sequence[Any]
    default: Any
    validator: Callable[[Any], Any] | None = None


class State(traitlets.TraitType[Any, Any]):
    """A trait of an explorer. Assigning it updates each figure and control whose function read it."""

    default_value: Any = None

    def get(self, obj: Any, cls: Any = None) -> Any:
        obj._accessed_traits.add(self.name)
        return super().get(obj, cls)

    def set(self, obj: Any, value: Any) -> None:
        super().set(obj, value)
        obj._refresh(self.name)


class Control(State):
    """A trait with a slider or a menu. ``get_options`` returns None if the explorer's input has no such control."""

    def __init__(
        self,
        get_options: Callable[[Any], Options | None],
        label: str,
        *,
        slider: bool = False,
        formatter: Callable[[Any], str] = str,
    ) -> None:
        super().__init__()
        self.get_options, self.label, self.slider, self.formatter = get_options, label, slider, formatter

    def get(self, obj: Any, cls: Any = None) -> Any:
        self._get_binding(obj)
        return super().get(obj, cls)

    def validate(self, obj: Any, value: Any) -> Any:
        options = self._get_binding(obj).options
        if options.validator:
            return options.validator(value)
        if value not in options.values:
            choices = format_items(map(repr, options.values), 12)
            raise WorkbenchError(f"{self.name} cannot be {value!r}. Choose from: {choices}.")
        return options.values[options.values.index(value)]

    def _get_binding(self, explorer: "Explorer") -> "ControlBinding":
        if self.name not in explorer.controls:
            raise AttributeError(f"This explorer has no {self.name} control, because its input does not support one.")
        return explorer.controls[self.name]


def control(label: str, **keywords: Any) -> Callable[[Callable[[Any], Options | None]], Control]:
    """Declare a Control from the method that returns its Options, as ``property`` does from a getter."""
    return lambda get_options: Control(get_options, label, **keywords)


class ControlBinding:
    """Keeps the ``widget`` of one explorer's control equal to its trait."""

    def __init__(self, explorer: "Explorer", trait: Control, options: Options) -> None:
        self._explorer, self._trait, self._name, self.options = explorer, trait, str(trait.name), options
        self._listed_values: list[Any] = []
        self._is_synchronizing = False
        widget_class = ipywidgets.SelectionSlider if trait.slider else ipywidgets.Dropdown
        self.widget = widget_class(
            description=trait.label,
            options=[""],
            layout={"width": "300px" if trait.slider else "max-content", "margin": "2px 14px 2px 2px"},
            style={"description_width": "initial"},
        )
        self.widget.observe(self._on_index_change, "index")

    @property
    def value(self) -> Any:
        return getattr(self._explorer, self._name)

    def set(self, value: Any) -> None:
        setattr(self._explorer, self._name, value)

    def _on_index_change(self, change: traitlets.Bunch) -> None:
        if not self._is_synchronizing:
            self._explorer._run_callback(self.set, self._listed_values[change["new"]])

    def synchronize(self) -> None:
        """Re-read the options, move the value into them if they changed, and update the widget."""
        previous, self.options = self.options, self._trait.get_options(self._explorer) or self.options
        values = self._listed_values
        if not values or self.options.values != previous.values:
            values = list(self.options.values if self._trait.slider else self.options.values[:MAX_MENU_SIZE])
            if self._listed_values and self.value not in self.options.values:
                self.set(values[-1] if self._trait.slider else self.options.default)
        if self.value not in values:
            values = [*values, self.value]
        if self._trait.slider:
            values = sorted(values, key=lambda value: np.inf if value is None else value)
        self._is_synchronizing = True
        try:
            if values != self._listed_values:
                self._listed_values = values
                self.widget.options = [(self._trait.formatter(value), index) for index, value in enumerate(values)]
            self.widget.index = values.index(self.value)
        finally:
            self._is_synchronizing = False


def format_none_as(text: str) -> Callable[[Any], str]:
    return lambda value: text if value is None else str(value)


def format_percent(fraction: float | None) -> str:
    return "default" if fraction is None else f"{100 * fraction:g}%"


def get_sequence_options(labelled: xr.Dataset | xr.DataArray, default_index: int = 0) -> Options:
    """Sequence names. Python may assign any name or index, including those beyond MAX_MENU_SIZE."""
    names = labelled["sequence"].values.tolist()
    return Options(names, names[default_index], lambda key: names[get_sequence_index(labelled, key)])


def create_window_control() -> Control:
    """The attention window of the explorer's ``trace``. The control is absent if ``trace`` is None."""

    def get_options(explorer: Any) -> Options | None:
        if (trace := explorer.trace) is None:
            return None
        return Options(WINDOWS, trace.model.window, lambda window: trace.validate_settings(window, trace.model.k)[0])

    return Control(get_options, "window", slider=True, formatter=format_none_as("no mask"))


def create_k_control() -> Control:
    """The prompt count of the explorer's ``trace``. The control is absent if ``trace`` is None."""

    def get_options(explorer: Any) -> Options | None:
        trace = explorer.trace
        return None if trace is None else Options(range(trace.model.settings["pool_size"] + 1), trace.model.k)

    return Control(get_options, "k", slider=True)
