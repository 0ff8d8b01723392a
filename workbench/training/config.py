"""Turn the arguments of ``wb.train`` into the record of a run, and initialize its directory."""

import platform
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

import workbench
from workbench.core.code_digest import compute_code_digest, is_comparable_digest
from workbench.core.distributed import get_rank_and_world_size
from workbench.core.errors import WorkbenchError, format_items
from workbench.core.files import PathLike, encode_header, translate_write_errors, write_bytes
from workbench.core.levels import Level
from workbench.core.validation import validate_choice, validate_integer
from workbench.data.store import compute_cache_key
from workbench.data.synthetic.generator import GENERATOR_VERSION
from workbench.data.synthetic.parameters import Population
from workbench.data.walks import Walks, get_subject_keys
from workbench.models.model import Model
from workbench.models.presets import PRESETS, STARTERS, build, get_default_settings, get_format_1_settings
from workbench.models.serialization import resolve_model
from workbench.retrieval.inference import validate_walks
from workbench.retrieval.protocols import resolve_protocol
from workbench.training.losses import ExtraLoss
from workbench.training.recipes import RECIPE_SETTINGS, RECIPES, Recipe, list_differences, resolve_recipe
from workbench.training.run_directory import RunDirectory

MIN_SUBJECTS_FOR_VALIDATION = 16
MAX_VALIDATION_SUBJECTS = 100


@dataclass
class RunConfig:
    model: Model
    splits: dict[str, Walks]  # "training" unless it is generated, and "validation" if there is any
    record: dict[str, Any]


def _create_initial_model(model: Model | PathLike, recipe: Recipe | None, seed: int, settings: dict[str, Any]) -> Model:
    if isinstance(model, str) and model in PRESETS:
        if recipe and recipe.paper_model and "window" in get_default_settings(model):
            settings = {"window": recipe.paper_window} | settings
        return build(model, seed=seed, **settings)
    if isinstance(model, str) and Path(model).stem == model and not Path(model).exists():
        validate_choice("model", model, [*PRESETS, *STARTERS])
    initial = resolve_model(model).with_settings(**settings) if settings else resolve_model(model)
    return replace(initial, initial_settings=initial.settings)


def _make_scorable(walks: Walks) -> Walks:
    """Held-out training subjects have no listed probes, so they fall back on the general protocol."""
    general = walks.index.drop_vars("role", errors="ignore").assign_attrs(protocol="general")
    for index in (walks.index, general):
        if len(walks.subjects) > 1 and resolve_protocol(index, None).can_score(index):
            return Walks.from_index(index, walks.get_store_header())
    raise WorkbenchError("Validation needs two or more subjects with two walks each. Add some, or pass validation=0.")


def _split_validation(walks: Walks, validation: Walks | int | None) -> dict[str, Walks]:
    if isinstance(validation, Walks):
        training_keys = set(get_subject_keys(walks.index))
        is_shared = np.array([key in training_keys for key in get_subject_keys(validation.index)])
        is_shared |= np.isin(validation.index["digest"].values, walks.index["digest"].values)
        if is_shared.any():
            raise WorkbenchError(
                f"Subjects {format_items(validation[is_shared].subjects)} are in both training and validation. "
                "Use walks.split(validation=3)."
            )
    else:
        subject_count = len(walks.subjects)
        if validation is None and MIN_SUBJECTS_FOR_VALIDATION <= subject_count <= len(walks) / 2:
            validation = int(np.clip(subject_count // 10, 4, MAX_VALIDATION_SUBJECTS))
        walks, validation = walks.hold_out(validation or 0)
    if len(walks.subjects) < 2:
        raise WorkbenchError("Training needs two or more subjects. Check walks.subjects, and the pattern= of load.")
    return {"training": walks} | ({"validation": _make_scorable(validation)} if len(validation) else {})


def _list_departures(model: Model, recipe: Recipe, dataset: str) -> list[str]:
    preset = RECIPES.get(recipe.name, recipe)
    departures = list_differences(recipe.to_dict(), preset.to_dict())
    if preset.paper_model:
        published = get_default_settings(preset.paper_model) | {"window": preset.paper_window}
        expected = {name: list(value) if isinstance(value, tuple) else value for name, value in published.items()}
        renamed = list_differences({"model": model.name}, {"model": preset.paper_model})
        departures += renamed or list_differences(model.settings, expected)
        departures += list_differences({"data": dataset}, {"data": preset.name})
        if model.level != Level.UNTRAINED:
            departures.append("started from trained weights")
    return departures + [f"initial weights: {departure}" for departure in model.departures]


def compute_run_code(network: torch.nn.Module, losses: Mapping[str, ExtraLoss]) -> str:
    return compute_code_digest(network, *(losses[name] for name in sorted(losses)))


def configure_run(
    walks: Walks | Population,
    model: Model | PathLike,
    settings: dict[str, Any],
    *,
    recipe: str | Recipe | None = None,
    seed: int = 0,
    validation: Walks | int | None = None,
    losses: Mapping[str, ExtraLoss] | None = None,
    directory: RunDirectory | None = None,
) -> RunConfig:
    named_recipe, losses = None if recipe is None else resolve_recipe(recipe), losses or {}
    is_preset = isinstance(model, str) and model in PRESETS
    for name in settings:
        validate_choice(
            "setting", name, [*RECIPE_SETTINGS, *(get_default_settings(str(model)) if is_preset else ("window", "k"))]
        )
    overrides = {name: value for name, value in settings.items() if name in RECIPE_SETTINGS}
    model_settings = {name: value for name, value in settings.items() if name not in RECIPE_SETTINGS}
    if is_preset and directory and directory.record_file.exists() and directory.read_record()["format"] == 1:
        model_settings = get_format_1_settings(str(model)) | model_settings  # the defaults when that run started
    seed = validate_integer("seed", seed, 0)
    initial = _create_initial_model(model, named_recipe, seed, model_settings)
    if not any(parameter.requires_grad for parameter in initial.network.parameters()):
        raise WorkbenchError(f"{initial.name} has no trainable parameters. Pass it directly to wb.embed.")
    if validation is not None and not isinstance(validation, Walks):
        overrides["validation"] = validation
    recipe = replace(named_recipe or RECIPES["quick" if initial.level == Level.UNTRAINED else "fine-tune"], **overrides)
    for setting in [{"window": window} for window in recipe.windows] + [{"k": k} for k in recipe.ks]:
        initial.make_view(setting)  # validates it before the first step

    data: dict[str, Any]
    if isinstance(walks, Population):
        splits = {"validation": _make_scorable(validation)} if isinstance(validation, Walks) else {}
        subject_count = recipe.steps * recipe.batch[0]
        data = {"walks": subject_count * recipe.batch[1], "subjects": subject_count, "population": asdict(walks)}
        data["fingerprint"] = compute_cache_key(GENERATOR_VERSION, asdict(walks))
        dataset = {"dataset": "generated subjects", "origin": "synthetic"}
    else:
        validate_walks(walks)
        labelled = walks[walks.index["subject"].values != ""]
        splits = _split_validation(labelled, validation if isinstance(validation, Walks) else recipe.validation)
        training = splits["training"]
        data = {"walks": len(training), "subjects": len(training.subjects), "fingerprint": training.fingerprint}
        recipe = replace(recipe, batch=(min(recipe.batch[0], data["subjects"]), recipe.batch[1]))
        dataset = training.index.attrs
    if recipe.batch[0] * recipe.batch[1] % (world_size := get_rank_and_world_size()[1]):
        raise WorkbenchError(
            f"batch={recipe.batch} cannot be divided evenly among {world_size} processes. Change batch=."
        )
    versions = {"gait-workbench": workbench.__version__, "torch": torch.__version__, "numpy": np.__version__}
    record = {
        "model": {"name": initial.name, "settings": initial.settings},
        "start": initial.fingerprint,
        "code": compute_run_code(initial.network, losses),
        "recipe": recipe.to_dict(),
        "seed": seed,
        "data": data,
        "validation": splits["validation"].subjects if "validation" in splits else [],
        "losses": sorted(losses),
        "dataset": dataset,
        "departures": _list_departures(initial, recipe, dataset["dataset"])
        + [f"extra loss {name}" for name in sorted(losses)],
        "versions": versions | {"python": platform.python_version()},
    }
    return RunConfig(initial, splits, record)


def validate_same_code(directory: RunDirectory, record: Mapping[str, Any], code: str) -> None:
    if is_comparable_digest(record.get("code")) and record["code"] != code:
        raise WorkbenchError(
            f"{directory.path} holds a different run: the code of the network or of losses= has changed since it "
            "started. Choose another out= directory, or restore the code."
        )


def _validate_same_run(directory: RunDirectory, stored: dict[str, Any], config: RunConfig) -> None:
    validate_same_code(directory, stored, config.record["code"])
    actual = dict(config.record)
    if not is_comparable_digest(stored.get("code")) and actual["start"] != stored["start"]:
        actual["start"] = replace(config.model, stored_code="").fingerprint
    differences = (
        list_differences(actual["recipe"], Recipe(**stored["recipe"]).to_dict())
        or list_differences({"model": actual["model"]["name"]}, {"model": stored["model"]["name"]})
        or list_differences(actual["model"]["settings"], stored["model"]["settings"])
        or list_differences(actual, {name: stored[name] for name in ("seed", "data", "validation", "losses", "start")})
    )
    if differences:
        raise WorkbenchError(
            f"{directory.path} holds a different run: this call has {format_items(differences, 3)}. "
            "Choose another out= directory, or open that run with wb.load."
        )


def initialize_directory(directory: RunDirectory, config: RunConfig, options: dict[str, Any]) -> None:
    """Write a new run's files, or check that the directory holds the same run."""
    names = {path.name for path in directory.path.glob("[!.]*")}
    # An initialization that was interrupted wrote the selections first, then the model, then the record.
    is_incomplete = names <= {directory.model_file.name, "training.nc", "validation.nc"} and "training.nc" in names
    if directory.path.is_file() or (names and not is_incomplete and not directory.record_file.exists()):
        raise WorkbenchError(f"{directory.path} holds other files. Give out= a new or empty directory.")
    with translate_write_errors(directory.path):
        directory.path.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.path / ".initialization.lock"):
        record, is_new = config.record, not directory.record_file.exists()
        if not is_new:
            _validate_same_run(directory, record := directory.read_record(), config)
        if directory.is_training():
            return
        for split, walks in config.splits.items():  # on every call, so that a run follows its data to a new path
            directory.write_walks(split, walks)
        if is_new:
            config.model.save(directory.model_file, overwrite=True)
        write_bytes(directory.record_file, encode_header("run", record | {"options": options}).encode())
