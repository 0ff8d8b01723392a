from . import data as data
from . import explore as explore
from . import models as models
from . import openset as openset
from . import plot as plot
from . import training as training
from .analysis.attribution import explain as explain
from .analysis.projection import project as project
from .analysis.tables import table as table
from .analysis.trace import trace as trace
from .core.errors import WorkbenchError as WorkbenchError
from .openset.gallery import Gallery as Gallery
from .retrieval.embeddings import embeddings as embeddings
from .retrieval.evaluation import evaluate as evaluate
from .retrieval.evaluation import evaluate_probes as evaluate_probes
from .retrieval.grew import grew_submission as grew_submission
from .retrieval.inference import embed as embed
from .retrieval.search import search as search
from .saving import load as load
from .saving import save as save
from .training.ablation import ablate as ablate
from .training.run import train as train

__version__: str
