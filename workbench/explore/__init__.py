"""Figures with controls. Every control is an attribute to read or set, and ``.figure`` is what is shown."""

from workbench.explore._attention import Attention as attention
from workbench.explore._embeddings import Embeddings as embeddings
from workbench.explore._evidence import Evidence as evidence
from workbench.explore._evidence import Playground as playground
from workbench.explore._prompts import Prompts as prompts
from workbench.explore._strangers import Strangers as strangers
from workbench.explore._training import Training as training
from workbench.explore._tuning import Tuning as tuning
from workbench.explore._walks import Browser as walks
from workbench.explore._why import Why as why
from workbench.explore.base import Explorer

__all__ = [
    "Explorer", "attention", "embeddings", "evidence", "playground", "prompts", "strangers", "training", "tuning",
    "walks", "why",
]  # fmt: skip
