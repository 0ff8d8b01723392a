"""Pixel attributions of a probe's distance to its match, or of the evidence for that match."""

from collections.abc import Callable

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from workbench.core.device import Device, configure_backend, resolve_device, translate_memory_errors
from workbench.core.errors import WorkbenchError
from workbench.core.files import PathLike
from workbench.core.provenance import Provenance, ResultType
from workbench.core.validation import validate_choice
from workbench.data.alignment import SIZE
from workbench.models.layers import scale_to_unit_range
from workbench.models.model import Model
from workbench.models.network import encode
from workbench.models.serialization import resolve_model
from workbench.openset.cohort import SearchResult
from workbench.openset.gallery import Gallery
from workbench.retrieval.distances import EUCLIDEAN
from workbench.retrieval.embeddings import DIMS, embeddings
from workbench.retrieval.inference import stack_clips

METHODS = ("integrated-gradients", "occlusion")
TARGETS = ("distance", "evidence")
STEP_COUNTS = (24, 72, 216)
COMPLETENESS_TOLERANCE = 0.025
BATCH_FRAME_COUNT = 256
BODY_PARTS = ("head", "shoulders", "chest", "waist", "hips", "thighs", "shins", "feet")
TargetFunction = Callable[[Tensor], Tensor]  # from a batch of embeddings to one value each


def _validate_clip(parameter_name: str, value: ArrayLike) -> NDArray[np.uint8]:
    clip = np.asarray(value)
    if clip.dtype != np.uint8 or clip.shape[1:] != (SIZE, SIZE) or not len(clip):
        raise WorkbenchError(
            f"{parameter_name} must be one walk's aligned frames, uint8 (frames, {SIZE}, {SIZE}), such as walks[0]; "
            f"it is {clip.dtype} {clip.shape}."
        )
    return clip


def _create_distance_target(entry: Tensor) -> TargetFunction:
    return lambda batch: EUCLIDEAN.compute_paired(batch, entry)


def _create_gallery_target(gallery: Gallery, probe: xr.DataArray, target: str) -> tuple[TargetFunction, str]:
    """Return the target for the probe's nearest entry, and that entry's name. The rest of the search stays fixed."""
    index, rejector = gallery.get_index(1, "cpu"), gallery.rejector
    result = index.search(torch.tensor(gallery.validate_compatible(probe).values))
    entry = rejector.transform(index.embeddings[result.entry_indices])

    def compute_distance(batch: Tensor) -> Tensor:
        return EUCLIDEAN.compute_paired(rejector.transform(batch), entry)

    def compute_match_mass(batch: Tensor) -> Tensor:
        repeated = SearchResult.concat([result] * len(batch))
        perturbed = repeated._replace(probe_indices=torch.arange(len(batch)), distance=compute_distance(batch))
        masses = rejector.opinion(perturbed, batch, index.embeddings).masses
        if masses is None:
            raise WorkbenchError(f"method={rejector.method!r} collects no evidence. Use target='distance'.")
        return masses[:, 0]

    entry_name = str(gallery.entries["sequence"].values[int(result.entry_indices)])
    return compute_distance if target == "distance" else compute_match_mass, entry_name


def explain(
    model: Model | PathLike,
    probe: ArrayLike,
    gallery: ArrayLike | Gallery,
    *,
    method: str = "integrated-gradients",
    target: str | None = None,
    device: Device = None,
) -> xr.DataArray:
    """Attribute a match to the probe's pixels, relative to blank frames.

    Parameters
    ----------
    model
        A model, its name or its path.
    probe
        One walk's aligned frames, such as ``walks[0]``.
    gallery
        Another walk's frames; or a ``wb.Gallery``, whose nearest entry is then the match.
    method
        ``"integrated-gradients"``, whose values sum to the target's change; or ``"occlusion"``, which blanks one
        block at a time and gives each pixel its block's effect.
    target
        ``"distance"``, or ``"evidence"`` for the match mass. The default is evidence with a Gallery.
    device
        The device of the network.

    Returns
    -------
    A DataArray (frame, height, width). Its attributes hold the target's ``value``, its ``baseline_value`` on blank
    frames, their difference ``change``, and the gallery's ``entry``.

    Examples
    --------
    >>> walks = wb.data.demo()
    >>> wb.explain("gei", walks[0][:8], walks[1]).shape
    (8, 64, 64)
    """
    from captum.attr import IntegratedGradients, Occlusion

    model, resolved_device, clip = resolve_model(model), resolve_device(device), _validate_clip("probe", probe)
    target = target or ("evidence" if isinstance(gallery, Gallery) else "distance")
    validate_choice("method", method, METHODS)
    validate_choice("target", target, TARGETS)
    if target == "evidence" and not isinstance(gallery, Gallery):
        raise WorkbenchError("target='evidence' needs a search. Pass gallery=wb.Gallery(enrolled, rejector).")
    network = model.make_inference_network(resolved_device, "float32")
    inputs = scale_to_unit_range(stack_clips([clip], resolved_device))
    provenance = Provenance.from_attrs(model.get_metadata())

    def embed(clips: Tensor) -> Tensor:
        return encode(network, clips).embedding.cpu()

    with (
        torch.no_grad(),
        configure_backend(resolved_device, "float32"),
        translate_memory_errors("Explain fewer frames, as in probe[:60]."),
    ):
        if isinstance(gallery, Gallery):
            probe_embedding = provenance.attach(embeddings(embed(inputs), subject="", dims=DIMS), ResultType.EMBEDDINGS)
            compute_target, entry_name = _create_gallery_target(gallery, probe_embedding, target)
            provenance = provenance.with_caveats(*gallery.rejector.warning.splitlines())
        else:
            match_inputs = stack_clips([_validate_clip("gallery", gallery)], resolved_device)
            compute_target, entry_name = _create_distance_target(embed(match_inputs)), ""

        def forward(clips: Tensor) -> Tensor:
            return compute_target(embed(clips)).to(resolved_device)

        value, baseline_value = forward(torch.cat([inputs, torch.zeros_like(inputs)])).tolist()
        change, batch_size = value - baseline_value, max(BATCH_FRAME_COUNT // len(clip), 1)
        if method == "occlusion":
            block_shape = (-(-len(clip) // 6), SIZE // len(BODY_PARTS), SIZE // 2)
            values = Occlusion(forward).attribute(inputs, block_shape, block_shape, perturbations_per_eval=batch_size)
        else:
            for step_count in STEP_COUNTS:
                values = IntegratedGradients(forward).attribute(
                    inputs, n_steps=step_count, internal_batch_size=batch_size
                )
                if abs(float(values.sum()) - change) <= COMPLETENESS_TOLERANCE * abs(change):
                    break

    dims = ("frame", "height", "width")
    coordinates = {
        "frame": np.arange(len(clip)),
        "silhouette": (dims, clip),
        "body_part": ("height", np.repeat(BODY_PARTS, SIZE // len(BODY_PARTS))),
    }
    attrs = {"method": method, "target": target, "entry": entry_name}
    attrs |= {"value": value, "baseline_value": baseline_value, "change": change}
    attribution = xr.DataArray(values[0].detach().float().cpu().numpy(), coordinates, dims, "attribution", attrs)
    return provenance.attach(attribution, ResultType.ATTRIBUTION)
