"""Train and score variants of one model over several seeds."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import xarray as xr

from workbench.core.errors import WorkbenchError, format_items
from workbench.core.files import PathLike
from workbench.core.provenance import ResultType, concat_results, get_provenance
from workbench.core.validation import validate_type
from workbench.data.store import compute_cache_key
from workbench.data.walks import Walks
from workbench.models.model import Model
from workbench.retrieval.evaluation import evaluate
from workbench.retrieval.inference import embed, validate_walks
from workbench.training.config import configure_run
from workbench.training.run import train as train_model

Variants = Mapping[str, Mapping[str, Any]]
# The switches of the VPNet paper's Table 7.
PAPER_VARIANTS: Variants = {
    "no shift": {"shift": False},
    "2D convolution": {"convolution": "2d"},
    "no prompts": {"k": 0},
    "no mask": {"window": None},
    "window 4": {"window": 4},
    "max+mean head": {"head": "max+mean"},
}
MEASURES = ("mean_rank1", "same_view", "rank5", "mAP", "mINP")
RUN_KEYWORDS = ("recipe", "validation", "losses")
DEVICE_KEYWORDS = ("device", "precision", "activation_checkpointing", "checkpoint_every")


def ablate(
    train: Walks,
    test: Walks,
    model: Model | PathLike = "vpnet-nano",
    *,
    variants: Variants = PAPER_VARIANTS,
    seeds: Sequence[int] = (0, 1, 2),
    out: PathLike,
    **common: Any,
) -> xr.Dataset:
    """Train variants of one model over several seeds, and score each. Repeat the call to resume it.

    Parameters
    ----------
    train, test
        The walks to train on and to score.
    model
        The preset or model that the variants change.
    variants
        ``wb.train`` keywords by name. A ``baseline`` with no changes is added, unless one variant is empty.
    seeds, out
        The seeds of each variant, and the directory of all the runs.
    common
        ``wb.train`` keywords for every variant.

    Returns
    -------
    A Dataset of scores over (variant, seed), with each variant's departures.

    Examples
    --------
    >>> train, test = wb.data.demo().sel(view="090", subject=["001", "002", "003", "004"]).split()
    >>> table = wb.ablate(train, test, variants={"k = 0": {"k": 0}}, seeds=[0], out="runs", steps=1, frames=3)
    >>> table["variant"].values.tolist()
    ['baseline', 'k = 0']
    """
    validate_walks(test)
    validate_type("variants", variants, Mapping, "a dict such as {'no prompts': {'k': 0}}")
    if not len(seeds) or len(set(seeds)) != len(seeds):
        raise WorkbenchError(f"seeds=[{format_items(seeds)}] must be one or more different numbers.")
    if all(variants.values()):
        variants = {"baseline": {}, **variants}
    keywords = {name: common | dict(changes) for name, changes in variants.items()}
    for variant in keywords.values():  # so that an error in the last variant is raised before the others train
        settings = {name: value for name, value in variant.items() if name not in RUN_KEYWORDS + DEVICE_KEYWORDS}
        configure_run(train, model, settings, **{name: variant[name] for name in RUN_KEYWORDS if name in variant})

    def score_variant(name: str, seed: int) -> xr.Dataset:
        directory_name = f"{re.sub(r'[^A-Za-z0-9]+', '-', name)[:40]}-{compute_cache_key(name)[:4]}"
        run = train_model(train, model, out=Path(out) / directory_name / f"seed-{seed}", seed=seed, **keywords[name])
        if run.state != "finished":
            raise WorkbenchError(f"Variant {name!r}, seed {seed}, was stopped. Repeat the call to continue.")
        scores = evaluate(embed(run.model, test, device=common.get("device")))
        scores = scores[[measure for measure in MEASURES if measure in scores]]
        return get_provenance(scores).attach(scores, ResultType.ABLATION)

    rows = [concat_results([score_variant(name, seed) for seed in seeds], "seed") for name in variants]
    changes = ("variant", [repr(dict(changes)) for changes in variants.values()])
    return concat_results(rows, "variant").assign_coords(variant=list(variants), seed=list(seeds), changes=changes)
