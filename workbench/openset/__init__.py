"""Open-set identification: rejectors, galleries, and the benchmark over stranger rates."""

from workbench.openset.evaluation import benchmark, leave_out
from workbench.openset.fitting import METHODS, fit, starter
from workbench.openset.gallery import Gallery
from workbench.openset.rejector import Rejector

__all__ = ["METHODS", "Gallery", "Rejector", "benchmark", "fit", "leave_out", "starter"]
