"""Gait Workbench: training, evaluation, inspection and open-set identification for gait recognition.

Every name loads on first use, so importing the package imports no numerical library.
"""

import lazy_loader

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
