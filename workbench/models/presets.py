"""Named networks. A preset is a module class and its settings."""

import copy
import hashlib
import inspect
import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from workbench.core.errors import WorkbenchError
from workbench.core.levels import Level
from workbench.core.seeding import fork_seeded_rng
from workbench.core.validation import validate_choice, validate_type
from workbench.models.baselines.gaitbase import GaitBase
from workbench.models.baselines.gaitgl import GaitGL
from workbench.models.baselines.gaitpart import GaitPart
from workbench.models.baselines.gaitset import GaitSet
from workbench.models.baselines.gei import EnergyImage
from workbench.models.model import FORMAT_1_SETTINGS, TRACE_SETTINGS, Model
from workbench.models.network import Traceable
from workbench.models.vpnet import VPNet

STARTERS = ("starter", "starter-v1")


class Preset(NamedTuple):
    factory: Callable[..., nn.Module]
    defaults: dict[str, Any]  # every setting that the factory takes


def _declare_preset(network: type[nn.Module], **settings: Any) -> Preset:
    return Preset(network, (network.__init__.__kwdefaults__ or {}) | settings)


_FOUR_STAGES: dict[str, Any] = {"widths": (64, 128, 256, 512), "strides": (1, 2, 2, 1), "window": 16}
_SMALL: dict[str, Any] = {"strides": (2, 1, 2), "stem_stride": 2, "cut": True, "parts": 8, "heads": 4, "window": 16}
PRESETS = {
    "vpnet-nano": _declare_preset(VPNet, **_SMALL, widths=(16, 32, 64), channels=64),
    "vpnet-mini": _declare_preset(VPNet, **_SMALL, widths=(16, 48, 96), depths=(1, 1, 2), channels=64),
    "vpnet-small": _declare_preset(VPNet, **_SMALL, widths=(24, 56, 112), depths=(1, 1, 2), channels=64),
    "vpnet-t": _declare_preset(VPNet),
    "vpnet-m": _declare_preset(VPNet, **_FOUR_STAGES, depths=(2, 2, 2, 2)),
    "vpnet-l": _declare_preset(VPNet, **_FOUR_STAGES, depths=(3, 4, 6, 3)),
    "gei": _declare_preset(EnergyImage),
    "gaitset": _declare_preset(GaitSet),
    "gaitset-large": _declare_preset(GaitSet, widths=(64, 128, 256)),
    "gaitpart": _declare_preset(GaitPart),
    "gaitpart-large": _declare_preset(GaitPart, widths=(32, 64, 128, 256), strips=(1, 1, 8, 8), channels=256),
    "gaitgl": _declare_preset(GaitGL),
    "gaitgl-large": _declare_preset(GaitGL, widths=(32, 64, 128, 256), repeats=2, strips=2, channels=256),
    "gaitbase": _declare_preset(GaitBase),
}
BUILT_IN = frozenset([*PRESETS, *STARTERS])


def names() -> list[str]:
    """List the presets, with those that you have registered.

    Returns
    -------
    The names that ``wb.models.build`` and ``wb.train`` take.

    Examples
    --------
    >>> "vpnet-t" in wb.models.names()
    True
    """
    return list(PRESETS)


def _add_preset(name: str, preset: Preset) -> None:
    if name in BUILT_IN:
        raise WorkbenchError(f"{name!r} is a built-in model. Give yours another name.")
    PRESETS[name] = preset


def _get_keyword_defaults(function: Callable[..., nn.Module]) -> dict[str, Any]:
    from annotationlib import Format

    # As strings, so that an annotation with an undefined name is not evaluated.
    parameters = inspect.signature(function, annotation_format=Format.STRING).parameters.values()
    defaults = {item.name: item.default for item in parameters if item.default is not item.empty}
    if isinstance(function, type) and any(item.kind is item.VAR_KEYWORD for item in parameters):
        parent = function.__mro__[1]  # it receives the other keywords
        if issubclass(parent, nn.Module) and parent is not nn.Module:
            return _get_keyword_defaults(parent) | defaults
    return defaults


def register(name: str, network: Callable[..., nn.Module], **settings: Any) -> None:
    """Name a network of your own, so that it builds, trains and reloads like the rest.

    Model files hold no code, so register it again before loading one in a new kernel.

    Parameters
    ----------
    name
        The preset's name.
    network
        A class or function. ``network(**settings)`` must return a module from clips (batch, frame, 64, 64) in 0 to 1,
        to (batch, channel) or (batch, part, channel).
    settings
        Defaults for its keywords.

    Returns
    -------
    None. ``wb.models.build(name)`` and ``wb.train(walks, name)`` now work.

    Examples
    --------
    >>> wb.models.register("narrow", wb.models.VPNet, widths=(8, 8, 16))
    >>> wb.models.build("narrow").settings["widths"]
    [8, 8, 16]
    """
    if isinstance(network, nn.Module) or not callable(network):
        raise WorkbenchError(
            f"network= must be a class or a function, not {type(network).__name__}. "
            "For an instance, use wb.models.wrap_module."
        )
    _add_preset(name, Preset(network, _get_keyword_defaults(network) | settings))


def _get_trace_settings(network: nn.Module) -> dict[str, Any]:
    return {name: getattr(network, name) for name in TRACE_SETTINGS if isinstance(network, Traceable)}


def _copy_module(template: nn.Module, **settings: Any) -> nn.Module:
    module = copy.deepcopy(template)
    vars(module).update(settings)
    return module


def wrap_module(module: nn.Module, *, name: str | None = None) -> Model:
    """Make a model of a live torch module, with the weights that it has.

    Training changes a copy. To load a saved copy in a new kernel, wrap an instance of the same architecture first.

    Parameters
    ----------
    module
        Maps clips (batch, frame, 64, 64) in 0 to 1, to (batch, channel) or (batch, part, channel).
    name
        By default, its class name and a digest of its architecture.

    Returns
    -------
    A model whose ``network`` is ``module`` itself.

    Examples
    --------
    >>> import torch
    >>> module = torch.nn.Sequential(torch.nn.AdaptiveAvgPool3d((1, 8, 8)), torch.nn.Flatten(), torch.nn.Linear(64, 5))
    >>> wb.embed(wb.models.wrap_module(module), wb.data.demo()[:2]).shape
    (2, 1, 5)
    """
    validate_type("module", module, nn.Module, "an instance of a torch module")
    architecture = [repr(module)] + [
        f"{key}={value}"
        for child in module.modules()
        for key, value in sorted(vars(child).items())
        if isinstance(value, int | float | str) and key not in ("training", "window", "k")
    ]
    name = name or f"{type(module).__name__}-{hashlib.sha256(repr(architecture).encode()).hexdigest()[:6]}"
    settings = _get_trace_settings(module)
    _add_preset(name, Preset(partial(_copy_module, copy.deepcopy(module).cpu()), settings))
    return Model(name, settings, module, initial_level=Level.IMPORTED)


def get_default_settings(name: str) -> dict[str, Any]:
    validate_choice("model", name, PRESETS)
    return PRESETS[name].defaults


def get_format_1_settings(name: str) -> dict[str, Any]:
    """Return the values that format 1 implied for those settings of a preset that it did not store."""
    return {key: value for key, value in FORMAT_1_SETTINGS.items() if key in get_default_settings(name)}


def build(name: str, *, seed: int = 0, **settings: Any) -> Model:
    """Build an untrained model from a preset.

    Parameters
    ----------
    name
        One of ``wb.models.names()``.
    seed
        Seeds the initial weights.
    settings
        Any keyword of the network, such as ``window`` and ``k``.

    Returns
    -------
    The model.

    Examples
    --------
    >>> wb.models.build("vpnet-nano", k=2).k
    2
    """
    defaults = get_default_settings(name)
    for setting in settings:
        validate_choice(f"setting of {name}", setting, defaults)
    try:
        settings = json.loads(json.dumps(defaults | settings, default=lambda value: value.tolist()))
    except AttributeError as error:
        raise WorkbenchError(
            f"The settings of {name!r} must be numbers, text or lists of them, so that they can be saved."
        ) from error
    with fork_seeded_rng(seed):
        network = PRESETS[name].factory(**settings).eval()
    return Model(name, settings | _get_trace_settings(network), network)
