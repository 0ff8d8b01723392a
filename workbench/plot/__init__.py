"""Results in, plotly figures out. Where a function takes a result, a dict of results compares runs."""

from workbench.plot._attention import attention, mask, prompt_share, temporal_shift
from workbench.plot._embeddings import ablation, cmc, embeddings, views
from workbench.plot._evidence import dirichlet, evidence, evidence_loss
from workbench.plot._prompts import prompt_information, prompts
from workbench.plot._strangers import det, operating_point, reliability, risk_coverage, strangers
from workbench.plot._training import training
from workbench.plot._tuning import lengths, setting, tuning
from workbench.plot._walks import damage, energy_image, stages, walks
from workbench.plot._why import why, why_by
from workbench.plot.export import save

__all__ = [
    "ablation", "attention", "cmc", "damage", "det", "dirichlet", "embeddings", "energy_image", "evidence",
    "evidence_loss", "lengths", "mask", "operating_point", "prompt_information", "prompt_share", "prompts",
    "reliability", "risk_coverage", "save", "setting", "stages", "strangers", "temporal_shift", "training", "tuning",
    "views", "walks", "why", "why_by",
]  # fmt: skip
