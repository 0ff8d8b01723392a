"""Run the backbone once and keep its features, so that a change of window or k costs only the head."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from workbench.analysis.attention import compute_attention
from workbench.analysis.feature_cache import IN_MEMORY_BYTES, Features, compute_features, copy_features
from workbench.analysis.prompts import compute_information, label_choice
from workbench.analysis.sweeps import sweep_lengths, sweep_settings
from workbench.core.device import Device, configure_backend, resolve_device, resolve_precision
from workbench.core.errors import WorkbenchError
from workbench.core.files import PathLike
from workbench.core.labels import get_nonempty_labels, get_sequence_index, match_labels
from workbench.core.levels import Level
from workbench.core.netcdf import load_into_memory, write_netcdf
from workbench.core.progress import create_progress_bar
from workbench.core.provenance import Provenance, ResultType
from workbench.core.seeding import fork_seeded_rng
from workbench.core.summary import Summarised
from workbench.core.validation import validate_choice, validate_integer
from workbench.data.limits import MAX_SEQUENCE_FRAMES
from workbench.data.walks import Walks
from workbench.models.model import Model
from workbench.models.network import Encoded, encode, share_activations
from workbench.models.serialization import resolve_model, restore_model
from workbench.models.vpnet import Window
from workbench.retrieval.embeddings import get_row_coordinates, label_embeddings
from workbench.retrieval.inference import group_by_length, stack_clips, validate_walks
from workbench.training.batches import StoredBatches
from workbench.training.recipes import RECIPE_SETTINGS, RECIPES
from workbench.training.train_step import refit_head

BATCH_VALUES = 1 << 19  # small enough to stay in the processor's cache
MAX_VERIFIED_FRAMES = 256
DEFAULT_LENGTHS = (4, 8, 16, 32, 64, 128, 256)
FeatureBatch = tuple[NDArray[np.intp], Tensor, dict[str, Any]]  # sequence indices, features, the head's activations


@dataclass(eq=False, repr=False)
class Trace(Summarised):
    """A VPNet's backbone features for some walks. ``wb.trace`` makes one.

    ``window`` and ``k`` default to the model's own in every method, and ``window=None`` is no mask.
    """

    model: Model
    index: xr.Dataset
    features: Features
    starts: NDArray[np.int64]
    precision: str
    walks: Walks | None = None  # absent where a saved trace is opened without its data
    device: torch.device = field(default_factory=resolve_device)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, key: Any) -> "Trace":
        """Select by a slice, a mask or a list of indices. The result shares these features."""
        indices = np.atleast_1d(np.arange(len(self))[key])
        walks = None if self.walks is None else self.walks[indices]
        return replace(self, index=self.index.isel(sequence=indices), starts=self.starts[indices], walks=walks)

    def sel(self, **labels: str | Iterable[str]) -> "Trace":
        """Return the sequences that match every label, as ``Walks.sel`` does."""
        return self[match_labels(self.index, labels)]

    @cached_property
    def subjects(self) -> list[str]:
        return get_nonempty_labels(self.index["subject"])

    @cached_property
    def frames(self) -> NDArray[np.int64]:
        return self.index["frames"].values

    def validate_settings(self, window: int | None, k: int) -> tuple[int | None, int]:
        return self.model.get_traceable().validate_settings(window, k)

    def get_features(self, sequence_index: int) -> Features:
        start = self.starts[sequence_index]
        return self.features[start : start + self.frames[sequence_index]]

    @cached_property
    def _inference_model(self) -> Model:
        network = copy.deepcopy(self.model.network).eval().requires_grad_(False).to(self.device)
        return replace(self.model, network=network, stored_code=self.model.code)

    @cached_property
    def _weights_digest(self) -> str:
        return self.model.compute_weights_digest()

    def _get_model(self, window: Window, k: int | None) -> Model:
        model = self._inference_model
        return model.make_view({"window": model.window if window is ... else window, "k": model.k if k is None else k})

    def _read_batches(self) -> Iterator[FeatureBatch]:
        for indices in group_by_length(self.frames, BATCH_VALUES // self.features[0].size):
            yield indices, torch.from_numpy(np.stack([self.get_features(row) for row in indices])).to(self.device), {}

    @cached_property
    def _cached_batches(self) -> list[FeatureBatch]:
        """With their queries, keys and values, batches take four times the memory of the features."""
        return list(self._read_batches()) if 4 * self.frames.sum() * self.features[0].nbytes <= IN_MEMORY_BYTES else []

    def _get_provenance(self, model: Model) -> Provenance:
        return Provenance.from_attrs(self.index.attrs | model.get_metadata(self._weights_digest))

    @torch.no_grad()
    def embed(self, *, window: Window = ..., k: int | None = None) -> xr.DataArray:
        """Return what ``wb.embed`` gives for ``model.with_settings(window=window, k=k)``."""
        model, indices, outputs = self._get_model(window, k), [], []
        network = model.get_traceable()
        with configure_backend(self.device, "float32"), create_progress_bar("Embedding", len(self), "walks") as bar:
            for batch_indices, features, activations in self._cached_batches or self._read_batches():
                with share_activations(activations):
                    outputs.append(network.forward_head(features, network.window, network.k).embedding)
                indices.append(batch_indices)
                bar.update(len(features))
        values = torch.cat(outputs).cpu().numpy()[np.concatenate(indices).argsort()]
        return label_embeddings(values, self.index, model, self.precision, self._weights_digest)

    @torch.no_grad()
    def prompts(self, *, k: int | None = None) -> xr.Dataset:
        """Return ``chosen`` (sequence, part, rank), best first; ``used``, ``similarity`` (sequence, part, prompt)."""
        model, indices, choices = self._get_model(..., k), [], []
        network = model.get_traceable()
        for batch_indices, features, activations in self._cached_batches or self._read_batches():
            with share_activations(activations):
                choices.append(network.select_prompts(features, network.k))
            indices.append(batch_indices)
        order = np.concatenate(indices).argsort()
        _, similarity, chosen = (torch.cat(column).cpu().numpy()[order] for column in zip(*choices, strict=True))
        prompts = label_choice(similarity, chosen).assign_coords(get_row_coordinates(self.index, model))
        return self._get_provenance(model).attach(prompts, ResultType.PROMPTS)

    @cached_property
    def _untrained(self) -> "Trace | None":
        """Random keys would leave most of the pool unused, so the control draws its keys from the data."""
        if self.walks is None:
            return None
        model = copy.deepcopy(self.model)
        with fork_seeded_rng(0):
            for module in model.network.modules():
                getattr(module, "reset_parameters", lambda: None)()
            control = _compute_trace(model, self.walks, self.device, self.precision)
            queries = torch.from_numpy(np.stack([control.get_features(row).mean(0) for row in range(len(self))]))
            model.get_traceable().initialize_keys(queries)
        return control

    def prompt_information(self, *, by: str = "view", k: int | None = None) -> xr.DataArray:
        """Return the bits that prompts give about a label, (source, part), beside two controls.

        The controls are shuffled labels, and an untrained network whose keys are drawn from these walks.
        """
        untrained = None if self._untrained is None else self._untrained.prompts(k=k)
        information = compute_information(self.prompts(k=k), untrained, by)
        return self._get_provenance(self._get_model(..., k)).attach(information, ResultType.PROMPT_INFORMATION)

    def attention(
        self, sequence: int | str, *, window: Window = ..., k: int | None = None, part: int | None = None
    ) -> xr.DataArray:
        """Return one walk's attention, (part, head, query, key), over its prompts and frames, with its ``mask``."""
        row, model = get_sequence_index(self.index, sequence), self._get_model(window, k)
        weights = compute_attention(
            model.get_traceable(), torch.tensor(self.get_features(row), device=self.device), part
        )
        weights = weights.assign_attrs(sequence=str(self.index["sequence"].values[row]))
        return self._get_provenance(model).attach(weights, ResultType.ATTENTION)

    def sweep(self, *, window: Sequence[int | None] | Window = ..., k: Sequence[int] | int | None = None) -> xr.Dataset:
        """Return ``wb.evaluate``'s scores over (window, k), and each paired ``difference`` from the trained setting.

        The window of no mask is labelled ``inf``.
        """
        windows = list(window) if isinstance(window, Iterable) else [window]
        ks = list(k) if isinstance(k, Iterable) else [k]
        return sweep_settings(self.embed, [[self._get_model(window, k) for k in ks] for window in windows])

    def shortened(self, frames: int) -> "Trace":
        """Return the first frames' features, for display. They were computed within the whole walk."""
        if validate_integer("frames", frames, 1) >= self.frames.max():
            return self
        model = replace(
            self.model, departures=[*self.model.departures, f"first {frames} frames of each walk's features"]
        )
        index = self.index.assign(frames=("sequence", np.minimum(self.frames, frames)))
        return replace(self, model=model, index=index, walks=None)

    def by_length(
        self, *, frames: Sequence[int] | None = None, window: Window = ..., k: int | None = None
    ) -> xr.Dataset:
        """Return rank-1 over (mask, frames), with the window and without, for clips cut to each length.

        The backbone runs again on the cut clips. ``walk_count`` is the number of walks that reach each length.
        """
        if (walks := self.walks) is None:
            raise WorkbenchError("by_length needs the trace's frames, whose store is missing. Call wb.trace again.")
        max_length = int(self.frames.max())
        if frames is None:
            frames = [*(length for length in DEFAULT_LENGTHS if length < 0.7 * max_length), max_length]
        lengths = list(dict.fromkeys(validate_integer("frames", length, 1, max_length) for length in frames))
        embedders = {
            length: (
                self if length == max_length else _compute_trace(self.model, walks, self.device, self.precision, length)
            ).embed
            for length in lengths
        }
        walk_counts = [int((self.frames >= length).sum()) for length in lengths]
        return sweep_lengths(embedders, self._get_model(window, k)).assign_coords(walk_count=("frames", walk_counts))

    def refit(
        self, *, window: Window = ..., k: int | None = None, on: "Trace | None" = None, seed: int = 0, **settings: Any
    ) -> "Trace":
        """Return this trace under a head retrained at that window and k. Its ``model`` can embed other walks.

        The head learns from the subjects of ``on``, or else of this trace, whose scores are then flagged.
        ``settings`` are fields of the ``refit`` recipe.
        """
        source, view = self if on is None else on, self._get_model(window, k)
        if source.model.fingerprint != self.model.fingerprint:
            raise WorkbenchError("on= was traced with another model. Call wb.trace(trace.model, training_walks).")
        if len(source.subjects) < 2:
            raise WorkbenchError("Refitting needs two or more subjects. Trace more walks.")
        for name in settings:
            validate_choice("setting", name, RECIPE_SETTINGS)
        source, recipe = source.sel(subject=source.subjects), replace(RECIPES["refit"], **settings)
        recipe = replace(recipe, batch=(min(recipe.batch[0], len(source.subjects)), recipe.batch[1]))
        sequences = [source.get_features(row) for row in range(len(source))]
        batches = StoredBatches(sequences, source.index["subject"].values, recipe.remove_augmentation(), seed)
        model = self.model.with_settings(window=view.window, k=view.k)
        refit_head(model.network, batches, recipe, seed=seed, device=self.device)
        model.departures += [f"refitted with {name}={value!r}" for name, value in settings.items()]
        return replace(self, model=model.add_training_subjects(source.index, Level.HEAD_REFITTED))

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write the features and the model as netCDF, and return the path."""
        features, starts = self.features, self.starts
        if self.frames.sum() < len(features):  # a selection must not carry other subjects' features
            features = copy_features(features, starts, self.frames)
            starts = np.append(0, self.frames.cumsum()[:-1])
        variables = {
            "features": (("frame", "part", "channel"), features),
            "start": ("sequence", starts),
            "weights": ("byte", np.frombuffer(self.model.serialize(), np.uint8)),
        }
        header: dict[str, Any] = {"model": self.model.get_header(), "precision": self.precision}
        header |= {"store": None} if self.walks is None else self.walks.get_store_header()
        return write_netcdf(path, "trace", self.index.assign(variables), header, overwrite)

    def summary(self) -> dict[str, object]:
        location = "on disk" if isinstance(self.features, np.memmap) else "in memory"
        return self.model.summary() | {
            "data": f"{self.index.attrs['dataset']} ({self.index.attrs['origin']})",
            "walks": f"{len(self):,} of {len(self.subjects):,} subjects ({int(self.frames.sum()):,} frames)",
            "features": f"{self.frames.sum() * self.features[0].nbytes / 1e6:,.0f} MB {location}",
        }


def restore_trace(header: Mapping[str, Any], content: xr.Dataset) -> Trace:
    model = restore_model(header["model"], safetensors.torch.load(content["weights"].values.tobytes()))
    index, walks = load_into_memory(content.drop_vars(["features", "start", "weights"])), None
    if header.get("store"):
        with suppress(WorkbenchError):  # the features are enough for all but pictures and by_length
            walks = Walks.from_index(index, header)
    features = copy_features(content["features"], np.array([0]), np.array([content.sizes["frame"]]))
    return Trace(model, index, features, content["start"].values, header["precision"], walks)


def _compute_trace(
    model: Model, walks: Walks, device: torch.device, precision: str, max_frames: int | None = None
) -> Trace:
    frame_counts = walks.index["frames"].values.clip(max=max_frames or MAX_SEQUENCE_FRAMES)
    features = compute_features(model, walks, frame_counts, device, precision)
    index, starts = walks.index.assign(frames=("sequence", frame_counts)), np.append(0, frame_counts.cumsum()[:-1])
    return Trace(model, index, features, starts, precision, walks, device)


@torch.no_grad()
def _verify_contract(model: Model, walks: Walks, device: torch.device) -> None:
    """Refuse a subclass whose ``forward`` is not what a trace computes, at its own setting and at another."""
    model = replace(model, network=copy.deepcopy(model.network).eval().to(device))
    clips = stack_clips([walks[int(walks.index["frames"].values.argmax())][:MAX_VERIFIED_FRAMES]], device) / 255
    features = model.get_traceable().forward_features(clips)
    for view in (model, model.make_view({"window": 3, "k": 1})):
        network, expected = view.get_traceable(), encode(view.network, clips)
        actual = network.forward_head(features, network.window, network.k)
        chosen = network.select_prompts(features, network.k).chosen
        is_equal = isinstance(actual, Encoded) and actual.embedding.shape == expected.embedding.shape
        is_equal = is_equal and bool((actual.embedding - expected.embedding).norm() <= 1e-4 * expected.embedding.norm())
        if not is_equal or (expected.prompts is not None and not chosen.equal(expected.prompts.chosen)):
            raise WorkbenchError(
                f"{model.name!r} cannot be traced: at window={network.window}, k={network.k}, its forward differs from "
                "forward_head(forward_features(clips), window, k). Move your change into forward_features, "
                "forward_head, compute_mask or select_prompts. wb.embed works with it as it is."
            )


def trace(model: Model | PathLike, walks: Walks, *, device: Device = None, precision: str = "auto") -> Trace:
    """Run a VPNet's backbone over the walks. Features past 512 MB are kept on disk.

    Parameters
    ----------
    model
        A VPNet or a subclass: a model, a run, a file or ``"starter"``.
    walks
        The walks to trace.
    device, precision
        As in ``wb.embed``.

    Returns
    -------
    A trace, with ``embed``, ``prompts``, ``prompt_information``, ``attention``, ``sweep``, ``by_length`` and ``refit``.

    Examples
    --------
    >>> trace = wb.trace("starter", wb.data.demo()[:2])
    >>> trace.prompts(k=3)["chosen"].shape
    (2, 8, 3)
    """
    model, device = copy.deepcopy(resolve_model(model)), resolve_device(device)
    model.get_traceable()
    validate_walks(walks)
    if model.code or model.stored_code is not None:
        _verify_contract(model, walks, device)
    return _compute_trace(model, walks, device, resolve_precision(device, precision))
