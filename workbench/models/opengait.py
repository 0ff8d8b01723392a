"""OpenGait's checkpoints of GaitSet, GaitPart, GaitGL and GaitBase, recognised by their tensors."""

import pickle
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workbench.core.errors import WorkbenchError, format_items
from workbench.core.levels import Level
from workbench.models.baselines.gaitpart import PARTS
from workbench.models.model import Model
from workbench.models.presets import build

Weights = dict[str, Tensor]
Translation = tuple[str, dict[str, Any], Weights]  # our preset, its settings, and the weights under our names
NORM = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


def _translate_gaitset(source: Weights) -> Translation:
    state_dict = {"project.weight": source.pop("Head.fc_bin")}
    for stage in range(3):
        for layer in range(2):
            state_dict[f"stages.{stage}.{layer}.conv.weight"] = source.pop(
                f"set_block{stage + 1}.forward_block.{2 * layer}.conv.weight"
            )
            if stage:
                state_dict[f"side.{stage - 1}.{layer}.conv.weight"] = source.pop(
                    f"gl_block{stage + 1}.{2 * layer}.conv.weight"
                )
    widths = [len(state_dict[f"stages.{stage}.0.conv.weight"]) for stage in range(3)]
    return "gaitset" if widths[0] == 32 else "gaitset-large", {"widths": widths}, state_dict


def _translate_gaitpart(source: Weights) -> Translation:
    names = sorted((name for name in source if name.startswith("Backbone.")), key=lambda name: int(name.split(".")[3]))
    state_dict = {f"convs.{layer}.conv.weight": source.pop(name) for layer, name in enumerate(names)}
    state_dict["project.weight"] = source.pop("Head.fc_bin")
    for branch, kind in enumerate(("conv1d3x1", "conv1d3x3")):
        for layer, role in ((0, "squeeze"), (2, "excite")):
            gates = [source.pop(f"TFA.pooling_func.{kind}.{part}.{layer}.conv.weight") for part in range(PARTS)]
            state_dict[f"motion.{branch}.{role}.weight"] = torch.cat(gates)
    return "gaitpart" if len(names) == 6 else "gaitpart-large", {}, state_dict


def _translate_gaitgl(source: Weights) -> Translation:
    repeats = 2 if "conv3d.2.conv3d.weight" in source else 1
    state_dict = {
        f"stem.{layer}.conv.weight": source.pop(f"conv3d.{2 * layer}.conv3d.weight") for layer in range(repeats)
    }
    state_dict |= {f"norm.{name}": source.pop(f"Bn.{name}") for name in NORM}
    state_dict |= {"merge.conv.weight": source.pop("LTA.0.conv3d.weight"), "power": source.pop("HPP.p")}
    state_dict["project.weight"] = source.pop("Head0.fc_bin")
    blocks = [
        f"GLConv{name}{inner}" for name in ("A0", "A1", "B2") for inner in ((".0", ".1") if repeats > 1 else ("",))
    ]
    for index, block in enumerate(blocks):
        for role, source_role in (("whole", "global"), ("local", "local")):
            state_dict[f"blocks.{index}.{role}.conv.weight"] = source.pop(f"{block}.{source_role}_conv3d.conv3d.weight")
    return "gaitgl" if repeats == 1 else "gaitgl-large", {}, state_dict


def _translate_gaitbase(source: Weights) -> Translation:
    layers = {"stem": ("conv1.conv", "bn1")}
    for block in range(4):
        prefix = f"layer{block + 1}.0"
        layers[f"blocks.{block}.first"] = (f"{prefix}.conv1", f"{prefix}.bn1")
        layers[f"blocks.{block}.second"] = (f"{prefix}.conv2", f"{prefix}.bn2")
        if block:
            layers[f"blocks.{block}.shortcut"] = (f"{prefix}.downsample.0", f"{prefix}.downsample.1")
    state_dict = {"project.weight": source.pop("FCs.fc_bin")}
    for layer, (conv, norm) in layers.items():
        state_dict[f"{layer}.conv.weight"] = source.pop(f"Backbone.forward_block.{conv}.weight")
        state_dict |= {f"{layer}.norm.{name}": source.pop(f"Backbone.forward_block.{norm}.{name}") for name in NORM}
    return (
        "gaitbase",
        {"widths": [len(state_dict[f"blocks.{block}.first.conv.weight"]) for block in range(4)]},
        state_dict,
    )


# A tensor that only this network has.
TRANSLATORS: dict[str, Callable[[Weights], Translation]] = {
    "gl_block2.0.conv.weight": _translate_gaitset,
    "TFA.pooling_func.conv1d3x1.0.0.conv.weight": _translate_gaitpart,
    "LTA.0.conv3d.weight": _translate_gaitgl,
    "Backbone.forward_block.layer1.0.conv1.weight": _translate_gaitbase,
}


def _read_weights(path: Path) -> Weights:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, ValueError, IndexError, KeyError) as error:
        raise WorkbenchError(
            f"{path} is truncated, or holds something besides tensors, so it was refused and nothing in it was run. "
            "Download it again, or save just its 'model' entry with torch.save."
        ) from error
    weights = saved.get("model", saved) if isinstance(saved, dict) else None
    if not isinstance(weights, dict) or not all(isinstance(tensor, Tensor) for tensor in weights.values()):
        raise WorkbenchError(f"{path} has no 'model' entry of tensors. Give a checkpoint that OpenGait saved.")
    return {str(name).removeprefix("module."): tensor for name, tensor in weights.items()}


def load_checkpoint(path: Path) -> Model:
    source = _read_weights(path)
    unknown_message = (
        f"{path} is not a standard GaitSet, GaitPart, GaitGL or GaitBase (its tensors: {format_items(source, 3)}). "
        "For another network, export its features and open them with wb.load."
    )
    translate = next((translate for tensor_name, translate in TRANSLATORS.items() if tensor_name in source), None)
    if translate is None:
        raise WorkbenchError(unknown_message)
    try:
        preset, settings, state_dict = translate(source)
        model = build(preset, **settings, channels=state_dict["project.weight"].shape[2])
        model.network.load_state_dict(state_dict)
    except (KeyError, RuntimeError, IndexError, ValueError) as error:
        raise WorkbenchError(unknown_message) from error
    # Only the classifier may be left over: any other tensor belongs to a layer that we would silently skip.
    if any(not re.match(r"BNNecks\.|Head1\.", name) for name in source):
        raise WorkbenchError(unknown_message)
    return replace(model, initial_level=Level.IMPORTED)
