from . import layouts as layouts
from .arrays import from_arrays as from_arrays
from .loader import load as load
from .synthetic.datasets import demo as demo
from .synthetic.datasets import synthetic_walks as synthetic_walks
from .walks import Walks as Walks
