"""``wb.train``, and the run that it returns."""

import copy
import time
import uuid
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import xarray as xr
from torch import nn

from workbench.core.device import Device, resolve_device, resolve_precision
from workbench.core.distributed import get_rank_and_world_size, join_processes
from workbench.core.errors import WorkbenchError, format_items
from workbench.core.files import PathLike, get_cache_directory
from workbench.core.provenance import Provenance, ResultType
from workbench.core.serialization import read_tensors
from workbench.core.summary import Summarised
from workbench.core.validation import validate_integer
from workbench.data.synthetic.parameters import Population
from workbench.data.walks import Walks
from workbench.models.model import Model
from workbench.models.serialization import load_run_model, restore_model
from workbench.training.config import compute_run_code, configure_run, initialize_directory, validate_same_code
from workbench.training.launcher import launch_training
from workbench.training.losses import ExtraLoss
from workbench.training.recipes import Recipe
from workbench.training.run_directory import RunDirectory
from workbench.training.trainer import run_training


class Run(Summarised):
    """A training run. It is read from its directory, so it is current whichever process is training.

    Parameters
    ----------
    path
        The run's directory. ``wb.train`` and ``wb.load`` return runs.
    network, losses
        The code that it was started with, where this process has it.

    Examples
    --------
    >>> wb.train(wb.data.demo().sel(view="090"), steps=1, batch=(2, 2), frames=3, validation=0).state
    'finished'
    """

    def __init__(
        self, path: Path, network: nn.Module | None = None, losses: Mapping[str, ExtraLoss] | None = None
    ) -> None:
        self.path, self._directory, self._network, self._losses = path, RunDirectory(path), network, losses or {}
        self.record = self._directory.read_record()

    @property
    def model(self) -> Model:
        """The model at the latest checkpoint. Its departures say if training is incomplete."""
        return load_run_model(self.path, self._network)

    @property
    def validation(self) -> Walks | None:
        """The walks of the held-out subjects, if any."""
        return self._directory.open_walks("validation") if self.record["validation"] else None

    @property
    def departures(self) -> list[str]:
        """Every way in which the run differs from its named recipe."""
        return self.record["departures"]

    @property
    def state(self) -> str:
        """running, finished, stopped or failed."""
        if self._directory.is_training():
            return "running"
        state: str = self._directory.read_progress()["state"]
        return "stopped" if state == "running" else state  # its process was killed

    @property
    def step(self) -> int:
        return self._directory.read_progress()["step"]

    @property
    def message(self) -> str:
        """Why it failed, or a warning that the embeddings collapsed."""
        return self._directory.read_progress()["message"]

    @property
    def time_remaining(self) -> timedelta | None:
        seconds = self._directory.read_progress()["seconds_left"]
        return timedelta(seconds=round(seconds)) if seconds is not None and self.state == "running" else None

    @property
    def history(self) -> xr.Dataset:
        """Each loss, ``active_triplets``, ``spread``, ``prompts_in_use``, ``restarts`` and ``validation_rank1``."""
        table = pd.DataFrame(self._directory.read_progress()["history"] or {"step": [], "loss": []}).set_index("step")
        step_count, state, departures = self.record["recipe"]["steps"], self.state, list(self.departures)
        if state in ("stopped", "failed"):
            departures.append(f"training {state} at step {self.step:,} of {step_count:,}")
        metadata = {"model": self.record["model"]["name"], "departures": "; ".join(departures)}
        history = xr.Dataset.from_dataframe(table).assign_attrs(steps=step_count)
        return Provenance.from_attrs(self.record["dataset"] | metadata).attach(history, ResultType.HISTORY)

    def wait(self) -> "Run":
        """Block until background training ends. Raises if it failed."""
        while self.state == "running":
            time.sleep(0.1)
        if self.state == "failed":
            raise WorkbenchError(self.message)
        return self

    def stop(self, *, wait: bool = True) -> "Run":
        """Stop after the current step, keeping a checkpoint."""
        if self.state == "running":
            self._directory.stop_file.touch()
        return self.wait() if wait and self.state == "running" else self

    def resume(
        self, *, background: bool = False, device: Device = None, losses: Mapping[str, ExtraLoss] | None = None
    ) -> "Run":
        """Continue from the last checkpoint, to the weights that an uninterrupted run would reach."""
        if self._directory.read_progress()["state"] == "finished" or (background and self.state == "running"):
            return self
        self._losses = losses or self._losses
        if sorted(self._losses) != self.record["losses"]:
            raise WorkbenchError(
                f"This run has extra losses ({format_items(self.record['losses'])}). Pass the same losses=."
            )
        network = self._network
        if network is None:
            network = restore_model(*read_tensors(self._directory.model_file, "model")).network
        validate_same_code(self._directory, self.record, compute_run_code(network, self._losses))
        device = device or self.record["options"]["device"]
        resolve_device(device)
        if get_rank_and_world_size()[0] == 0 and self.state != "running":
            self._directory.stop_file.unlink(missing_ok=True)
        # A loss with weights is copied, like the network, so that nothing of the caller's changes.
        losses = {
            name: copy.deepcopy(loss) if isinstance(loss, nn.Module) else loss for name, loss in self._losses.items()
        }
        (launch_training if background else run_training)(self._directory, network, losses, device)
        return self

    def summary(self) -> dict[str, object]:
        record, history = self.record, self.history
        rows: dict[str, object] = {
            "state": f"{self.state} at step {self.step:,} of {record['recipe']['steps']:,}",
            "time remaining": self.time_remaining,
            "model": record["model"]["name"],
            "recipe": f"{record['recipe']['name']}, seed {record['seed']}",
            "departures": "; ".join(self.departures),
            "data": f"{record['data']['walks']:,} walks of {record['data']['subjects']:,} subjects",
            "validation subjects": format_items(record["validation"]),
            "message": self.message,
            "directory": self.path,
        }
        if "validation_rank1" in history:
            rows["validation rank-1"] = f"{float(history['validation_rank1'].dropna('step')[-1]):.1f}%"
        return {name: value for name, value in rows.items() if value}


def train(
    walks: Walks | Population,
    model: Model | PathLike = "vpnet-nano",
    *,
    recipe: str | Recipe | None = None,
    out: PathLike | None = None,
    seed: int = 0,
    validation: Walks | int | None = None,
    losses: Mapping[str, ExtraLoss] | None = None,
    device: Device = None,
    precision: str = "auto",
    activation_checkpointing: bool = False,
    checkpoint_every: int | None = None,
    background: bool = False,
    **settings: Any,
) -> Run:
    """Train a preset, or fine-tune a copy of a model. Repeating a call with the same ``out`` resumes it.

    Parameters
    ----------
    walks
        Stored walks, or a ``wb.data.Population`` to render new synthetic subjects for every batch.
    model
        A preset's name, or a model, a model file or ``"starter"`` to fine-tune.
    out, seed
        The run's directory, and the seed of its weights and batches. Other settings or changed code in the same
        directory are refused.
    recipe
        ``quick`` (the default), ``fine-tune`` (the default for trained weights), or the VPNet paper's ``casia-b``,
        ``oumvlp``, ``gait3d`` or ``grew``; or ``starter``.
    validation
        Walks to validate on, or how many subjects to hold out. By default a tenth, from 16 subjects upwards.
    losses
        Extra terms by name, each a function of embeddings (batch, part, channel) and class numbers.
    device, precision
        As in ``wb.embed``.
    activation_checkpointing
        Recompute the network's blocks in the backward pass: slower, in much less memory.
    checkpoint_every
        In steps. By default a checkpoint is kept every 30 seconds.
    background
        Train in a process that outlives this one, and return at once.
    settings
        Any field of the recipe, such as ``steps``, or of the model, such as ``window``.

    Returns
    -------
    The run. On SIGINT or SIGTERM a checkpoint is saved, and then KeyboardInterrupt or SystemExit is raised.

    Examples
    --------
    >>> run = wb.train(wb.data.demo().sel(view="090"), "vpnet-nano", steps=1, batch=(2, 2), frames=3, validation=0)
    >>> run.departures[0]
    'steps=1, not 600'
    """
    resolve_precision(resolve_device(device), precision)
    join_processes(resolve_device(device))
    rank, world_size = get_rank_and_world_size()
    if world_size > 1 and (out is None or background):
        raise WorkbenchError("Under torchrun, give an out= directory that every process can reach, and no background=.")
    path = Path(out).expanduser().resolve() if out else get_cache_directory("runs") / uuid.uuid4().hex[:12]
    directory = RunDirectory(path)
    config = configure_run(
        walks, model, settings, recipe=recipe, seed=seed, validation=validation, losses=losses, directory=directory
    )
    options = {
        "device": None if device is None else str(device),
        "precision": precision,
        "activation_checkpointing": bool(activation_checkpointing),
        "checkpoint_every": checkpoint_every and validate_integer("checkpoint_every", checkpoint_every, 1),
    }
    if rank == 0:
        initialize_directory(directory, config, options)
    if world_size > 1:
        torch.distributed.barrier()
    return Run(path, copy.deepcopy(config.model.network), losses).resume(background=background)
