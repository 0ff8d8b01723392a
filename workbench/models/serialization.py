"""Open model files: safetensors weights, with the settings and training subjects in the header."""

import copy
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workbench.core.code_digest import is_comparable_digest
from workbench.core.errors import WorkbenchError
from workbench.core.files import PathLike, decode_header, resolve_existing_path
from workbench.core.levels import Level
from workbench.core.serialization import read_tensors
from workbench.models.model import DIGESTS_TENSOR, FORMAT_1_SETTINGS, TRACE_SETTINGS, Model, find_attention_heads
from workbench.models.network import Traceable
from workbench.models.opengait import load_checkpoint
from workbench.models.presets import PRESETS, STARTERS, build, get_default_settings, get_format_1_settings

MODEL_FILE, CHECKPOINT_FILE = "model.safetensors", "checkpoint.safetensors"
RECORD_FILE, PROGRESS_FILE = "run.json", "progress.json"
CHANGED_CODE = "the network's code has changed since these weights were saved"
INCOMPLETE_TRAINING = "training stopped at step {step:,} of {steps:,}"


def get_starter_path(name: str = "starter") -> Path:
    return Path(__file__).with_name(f"{name}.safetensors")


def restore_model(header: Mapping[str, Any], tensors: Mapping[str, Tensor], network: nn.Module | None = None) -> Model:
    """Return the model of a file's contents. The weights go into a copy of ``network``, or else into its preset."""
    name, settings = header["name"], header["settings"]
    if network is None and name not in PRESETS:
        raise WorkbenchError(
            f"This model is a {name!r}, which is defined outside the package. Run the cell that defines it and calls "
            f"wb.models.register({name!r}, ...) or wb.models.wrap_module, then load it again."
        )
    if name in PRESETS:
        settings = get_format_1_settings(name) | settings
    if network is None:
        # A subclass need not take the settings of its window and head as keywords.
        attributes = {*TRACE_SETTINGS, *FORMAT_1_SETTINGS} - set(get_default_settings(name))
        network = build(name, **{key: value for key, value in settings.items() if key not in attributes}).network
    network = copy.deepcopy(network).cpu().eval()
    for head in find_attention_heads(network):
        vars(head).update({key: settings.get(key, value) for key, value in FORMAT_1_SETTINGS.items()})
    if isinstance(network, Traceable):
        network.window, network.k = settings.get("window", network.window), settings.get("k", network.k)
    model = Model(name, settings, network)
    weights = dict(tensors)
    model.training_digests = weights.pop(DIGESTS_TENSOR, torch.empty(0, dtype=torch.int64)).numpy()
    try:
        model.network.load_state_dict(weights)
    except RuntimeError as error:
        raise WorkbenchError(
            f"The saved weights do not fit {name!r} as it is now. Restore its definition. {error}"
        ) from error
    model.trained_on, model.initial_level = header["trained_on"], Level(header["level"])
    model.departures = list(header["departures"])
    if not is_comparable_digest(header.get("code")):
        model.stored_code = (header.get("code") or "") if model.code else None
    elif header["code"] != model.code and CHANGED_CODE not in model.departures:
        model.departures.append(CHANGED_CODE)
    return model


def load_run_model(directory: Path, network: nn.Module | None = None) -> Model:
    """Return a run's latest checkpoint, with a departure if the run is incomplete."""
    header, tensors = read_tensors(directory / MODEL_FILE, "model")
    model = restore_model(header, tensors, network)
    if not (directory / RECORD_FILE).exists():
        return model
    record, progress = (
        decode_header(path.read_bytes(), path) if path.exists() else {}
        for path in (directory / RECORD_FILE, directory / PROGRESS_FILE)
    )
    if progress.get("state") == "finished":
        return model
    if not (directory / CHECKPOINT_FILE).exists():
        raise WorkbenchError(
            f"The run in {directory} has no checkpoint yet, so its weights are untrained. "
            + (progress.get("message") or "Wait for it with run.wait(), or continue it with run.resume().")
        )
    if header["format"] == 1:  # later formats store this departure in the model file
        model.departures.append(
            INCOMPLETE_TRAINING.format(step=progress.get("step", 0), steps=record["recipe"]["steps"])
        )
    if progress.get("state") == "failed":
        model.departures.append(f"training failed: {progress['message'].partition('.')[0]}")
    return model


def load(source: PathLike) -> Model:
    """Open trained weights. No code in a file is run.

    Parameters
    ----------
    source
        ``"starter"``, ``"starter-v1"`` (the same weights, under a fixed name), a run's directory, a saved model, or an
        OpenGait checkpoint.

    Returns
    -------
    The model.

    Examples
    --------
    >>> wb.models.load("starter").k
    6
    """
    if source in STARTERS:
        model = restore_model(*read_tensors(get_starter_path(str(source)), "model"))
        return replace(model, initial_level=Level.PRETRAINED)
    if source in PRESETS and not Path(source).exists():
        raise WorkbenchError(f"{source!r} is a preset, with no trained weights. Use wb.models.build or wb.train.")
    path = resolve_existing_path(source)
    if path.is_dir() and not (path / MODEL_FILE).exists():
        raise WorkbenchError(f"{path} is not a training run. Give the out= directory of wb.train, or a model file.")
    if path.is_dir() or path.name == MODEL_FILE:
        return load_run_model(path if path.is_dir() else path.parent)
    if not is_safetensors(path) and path.suffix.lower() in (".pt", ".pth"):
        return load_checkpoint(path)
    return restore_model(*read_tensors(path, "model"))


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(10)[8:] == b'{"'


def resolve_model(model: Model | PathLike) -> Model:
    """Return a model as it is, a run's or a trace's model, ``"gei"``, or whatever ``load`` opens."""
    if isinstance(resolved := getattr(model, "model", model), Model):
        return resolved
    if not isinstance(model, str | os.PathLike):
        raise WorkbenchError(
            f"Expected a model, not {type(model).__name__}. Use run.model, wb.models.load or wb.models.build; "
            "a torch module of your own needs wb.models.wrap_module."
        )
    return build("gei") if model == "gei" else load(model)
