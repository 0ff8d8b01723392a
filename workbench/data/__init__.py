"""Silhouette data: read any supported layout, prepare it once, and reopen it from a store."""

import lazy_loader

# Lazy, so that worker processes import only the modules that they use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
