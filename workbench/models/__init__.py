"""The networks: building, registering, saving and loading them."""

from workbench.models.model import Model
from workbench.models.presets import build, names, register, wrap_module
from workbench.models.serialization import load
from workbench.models.vpnet import VPNet

__all__ = ["Model", "VPNet", "build", "load", "names", "register", "wrap_module"]
