"""A network together with what is known about it."""

import copy
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray
from torch import nn

from workbench.core.code_digest import compute_code_digest
from workbench.core.device import PRECISIONS
from workbench.core.errors import WorkbenchError
from workbench.core.files import PathLike, write_bytes
from workbench.core.levels import Level
from workbench.core.serialization import pack_tensors
from workbench.core.summary import Summarised
from workbench.core.validation import validate_choice
from workbench.data.walks import get_subject_keys
from workbench.models.head import AttentionHead
from workbench.models.layers import Conv
from workbench.models.network import Traceable

# Settings that format 1 lacks, with the values that it implied. They stay out of the fingerprint at these values.
FORMAT_1_SETTINGS = {"temporal_pooling": "max", "residual": True}
TRACE_SETTINGS = ("window", "k", "pool_size")
DIGESTS_TENSOR = "workbench.training_digests"
PREPROCESSING = "standard alignment to 64 x 64, divided by 255; the network cuts its own side columns"


def find_attention_heads(network: nn.Module) -> list[AttentionHead]:
    return [module for module in network.modules() if isinstance(module, AttentionHead)]


def _get_content_digests(index: xr.Dataset) -> NDArray[np.int64]:
    return index["source_digest" if "source_digest" in index else "digest"].values


@dataclass(eq=False, repr=False)
class Model(Summarised):
    """A plain torch ``network``, with its name, settings and training history.

    ``wb.models.build``, ``wb.models.load``, ``wb.models.wrap_module`` and ``run.model`` return one.

    Parameters
    ----------
    name, initial_settings
        The preset and the keywords that built the network. ``settings`` has the current window and k.
    trained_on
        The training subjects of each data set. ``training_digests`` identifies their sequences by content.
    initial_level
        How the initial settings relate to the weights. ``level`` also accounts for a changed window or k.
    departures
        How the training differed from its recipe.
    stored_code
        The code digest of a file whose digest this Python cannot check. By default it is computed from the network.

    Examples
    --------
    >>> model = wb.models.build("vpnet-nano")
    >>> model.with_settings(window=8).settings["window"], model.window
    (8, 16)
    """

    name: str
    initial_settings: dict[str, Any]
    network: nn.Module
    trained_on: dict[str, list[str]] = field(default_factory=dict)
    training_digests: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    initial_level: Level = Level.UNTRAINED
    departures: list[str] = field(default_factory=list)
    stored_code: str | None = None

    def __post_init__(self) -> None:
        self.initial_settings = self.settings | self.initial_settings

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords that built the network, with the current values of those that can be changed on it."""
        settings = dict(self.initial_settings)
        if isinstance(self.network, Traceable):
            settings |= {name: getattr(self.network, name) for name in TRACE_SETTINGS if name in settings}
        for head in find_attention_heads(self.network):
            settings |= {name: getattr(head, name) for name in FORMAT_1_SETTINGS}
        return settings

    @property
    def window(self) -> int | None:
        return self.settings.get("window")

    @property
    def k(self) -> int | None:
        return self.settings.get("k")

    @property
    def level(self) -> str:
        is_changed = self.settings != self.initial_settings and self.initial_level != Level.UNTRAINED
        return (Level.AS_TRAINED if is_changed else self.initial_level).value

    @property
    def code(self) -> str:
        """A digest of the user's own code in the network; empty for a built-in one."""
        return compute_code_digest(self.network) if self.stored_code is None else self.stored_code

    @property
    def fingerprint(self) -> str:
        """Changes with the weights, the settings or the code, and so exactly when embeddings stop being comparable."""
        return self.get_metadata()["fingerprint"]

    def compute_weights_digest(self) -> str:
        digest = hashlib.sha256()
        for name, tensor in sorted(self.network.state_dict().items()):
            digest.update(name.encode())
            digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def get_metadata(self, weights_digest: str | None = None) -> dict[str, Any]:
        """Return the attributes that this model's results carry."""
        settings, code = self.settings, self.code
        hashed = settings
        if isinstance(self.network, Traceable) or find_attention_heads(self.network):
            hashed = {name: value for name, value in settings.items() if (name, value) not in FORMAT_1_SETTINGS.items()}
        identity = json.dumps([self.name, hashed, weights_digest or self.compute_weights_digest()], sort_keys=True)
        metadata = {"model": self.name, "fingerprint": hashlib.sha256((identity + code).encode()).hexdigest()[:16]}
        if next(self.network.parameters(), None) is not None:
            metadata["level"] = self.level
        metadata |= {name: settings[name] for name in ("window", "k") if name in settings}
        optional = {"code": code, "departures": "; ".join(self.departures)}
        return metadata | {name: value for name, value in optional.items() if value}

    def get_traceable(self) -> Traceable:
        if not isinstance(self.network, Traceable) or self.k is None or not find_attention_heads(self.network):
            raise WorkbenchError(f"This {self.name} has no window or prompts. Use a VPNet with its attention head.")
        return self.network

    def make_view(self, settings: Mapping[str, Any]) -> Self:
        """Return this model at another window or k, sharing its weights."""
        for name in settings:
            validate_choice("setting", name, ("window", "k"))
        network: Any = copy.copy(self.get_traceable())
        network.window, network.k = network.validate_settings(**{"window": self.window, "k": self.k, **settings})
        return replace(self, network=network)

    def with_settings(self, **settings: Any) -> Self:
        """Return a copy with another ``window`` or ``k``. The weights stay as they were trained."""
        return copy.deepcopy(self.make_view(settings))

    def add_training_subjects(self, index: xr.Dataset, level: Level) -> Self:
        """Return this model as trained, at its current settings, on the sequences of a walks index."""
        trained_on = {dataset: set(subjects) for dataset, subjects in self.trained_on.items()}
        for dataset, subject in get_subject_keys(index):
            if subject:
                trained_on.setdefault(dataset, set()).add(subject)
        return replace(
            self,
            initial_settings=self.settings,
            initial_level=level,
            trained_on={dataset: sorted(subjects) for dataset, subjects in trained_on.items()},
            training_digests=np.union1d(self.training_digests, _get_content_digests(index)),
        )

    def find_training_rows(self, index: xr.Dataset) -> NDArray[np.bool_]:
        """Return a mask of the rows whose subject the model was trained on, by name or by any sequence's content."""
        names = {(dataset, subject) for dataset, subjects in self.trained_on.items() for subject in subjects}
        is_training = np.array([key in names for key in get_subject_keys(index)], bool)
        is_training |= np.isin(_get_content_digests(index), self.training_digests)
        subjects = index["subject"].values
        return is_training | np.isin(subjects, subjects[is_training & (subjects != "")])

    def make_inference_network(self, device: torch.device, precision: str) -> nn.Module:
        """Return a copy of the network with its norms folded away, channels last, and convolutions cast."""
        network = copy.deepcopy(self.network).eval().requires_grad_(False).to(device)
        for module in list(network.modules()):
            if isinstance(module, Conv):
                module.freeze(PRECISIONS[precision])
        return network

    def get_header(self) -> dict[str, Any]:
        header = {name: getattr(self, name) for name in ("name", "settings", "trained_on", "level", "departures")}
        # None is unknown code, as in format 1; an empty digest is a built-in network.
        return header | {"code": None if self.stored_code == "" else self.code, "preprocessing": PREPROCESSING}

    def serialize(self) -> bytes:
        tensors = self.network.state_dict() | {DIGESTS_TENSOR: torch.from_numpy(self.training_digests)}
        return pack_tensors("model", self.get_header(), tensors)

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write the weights and metadata as safetensors, and return the path. The file holds no code."""
        return write_bytes(path, self.serialize(), overwrite=overwrite)

    def summary(self) -> dict[str, object]:
        datasets = [f"{len(subjects):,} subjects of {dataset}" for dataset, subjects in self.trained_on.items()]
        metadata = self.get_metadata()
        if "level" in metadata:
            metadata["level"] = Level(self.level).description
        return metadata | {
            "parameters": f"{sum(weight.numel() for weight in self.network.parameters()):,}",
            "trained on": "; ".join(datasets) or "no subjects of a stored data set",
        }
