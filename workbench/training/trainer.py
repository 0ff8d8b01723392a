"""The training loop: steps, history, checkpoints and stopping."""

import signal
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from workbench.core.device import Device, configure_backend, resolve_device, resolve_precision, translate_memory_errors
from workbench.core.distributed import gather, get_rank_and_world_size
from workbench.core.errors import WorkbenchError, WorkbenchWarning
from workbench.core.files import write_bytes
from workbench.core.levels import Level
from workbench.core.progress import create_progress_bar
from workbench.core.seeding import fork_seeded_rng
from workbench.core.serialization import pack_tensors, read_tensors
from workbench.data.synthetic.parameters import Population
from workbench.data.walks import Walks
from workbench.models.model import Model
from workbench.models.serialization import INCOMPLETE_TRAINING, restore_model
from workbench.retrieval.evaluation import evaluate
from workbench.retrieval.inference import embed
from workbench.training.batches import BatchSource, GeneratedBatches, StoredBatches
from workbench.training.losses import ExtraLoss
from workbench.training.recipes import Recipe
from workbench.training.run_directory import RunDirectory
from workbench.training.train_step import TrainStep

HISTORY_ROW_COUNT = 400
VALIDATION_COUNT = 8
CHECKPOINT_SECONDS = 30
GPU_CHECK_INTERVAL = 25  # steps between checks for NaN or a stop request, each of which synchronizes with the host
COLLAPSED_SPREAD = 0.002
OUT_OF_MEMORY_ADVICE = "Pass activation_checkpointing=True to wb.train, or make batch= or frames= smaller."


@contextmanager
def _defer_signals() -> Iterator[list[int]]:
    """Collect SIGINT and SIGTERM, so that a checkpoint is whole, then raise them. A second signal raises at once."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def raise_signal() -> None:
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])

    def handle_signal(signal_number: int, _: object) -> None:
        received.append(signal_number)
        if len(received) > 1:
            raise_signal()

    previous = {number: signal.signal(number, handle_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        raise_signal()


class Trainer:
    """Takes a model from its directory's last checkpoint towards the recipe's last step."""

    def __init__(
        self,
        model: Model,
        step: TrainStep,
        source: BatchSource,
        directory: RunDirectory,
        validation: Walks | None,
        checkpoint_every: int | None,
    ) -> None:
        self._model, self._train_step, self._source, self._directory = model, step, source, directory
        self._validation, self._checkpoint_every, self._recipe = validation, checkpoint_every, step.recipe
        self._is_main_process = get_rank_and_world_size()[0] == 0
        self.step, self._message = 0, ""
        self.history: list[dict[str, float]] = []
        if directory.checkpoint_file.exists():
            header, tensors = read_tensors(directory.checkpoint_file, "checkpoint")
            step.load_state(tensors)
            self.step, self.history = header["step"], header["history"]
        self.saved_step = self.step

    def _write_progress(self, state: str, seconds_left: float | None = None) -> None:
        if self._is_main_process:
            progress = {"step": self.step, "history": self.history, "seconds_left": seconds_left}
            self._directory.write_progress({"state": state, "message": self._message, **progress})

    def _make_divergence_error(self) -> WorkbenchError:
        kept = f"The last good checkpoint, from step {self.saved_step}, is kept in {self._directory.path}."
        return WorkbenchError(
            f"The loss turned NaN at step {self.step}. {kept if self.saved_step else 'There is no checkpoint.'} "
            "Train again with a lower learning_rate=."
        )

    def _save_checkpoint(self) -> None:
        state, step_count = self._train_step.get_state(), self._recipe.steps
        if not all(tensor.isfinite().all() for tensor in state.values()):
            raise self._make_divergence_error()
        if self._is_main_process:
            departures = list(self._model.departures)
            if self.step < step_count:
                departures.append(INCOMPLETE_TRAINING.format(step=self.step, steps=step_count))
            if self._message:
                departures.append("the embeddings collapsed in training")
            # The model goes first: a checkpoint's presence says that the model file holds trained weights.
            replace(self._model, departures=departures).save(self._directory.model_file, overwrite=True)
            header = {"step": self.step, "history": self.history}
            write_bytes(self._directory.checkpoint_file, pack_tensors("checkpoint", header, state))
        self.saved_step = self.step

    def _record_history(self, terms: dict[str, Tensor], device: torch.device, precision: str) -> None:
        step_count = self._recipe.steps
        validation = self._validation if self.step * VALIDATION_COUNT % step_count < VALIDATION_COUNT else None
        if self.step % max(step_count // HISTORY_ROW_COUNT, 1) and validation is None and self.step < step_count:
            return
        row = {"step": self.step, **{name: float(term) for name, term in terms.items()}}
        row["learning_rate"] = self._recipe.get_learning_rate(self.step - 1)
        if validation is not None:
            embeddings = embed(self._model, validation, device=device, precision=precision)
            if not embeddings.notnull().all():
                raise self._make_divergence_error()
            row["validation_rank1"] = float(evaluate(embeddings, device=device)["mean_rank1"].mean())
        self.history.append(row)
        if self.step < min(20, step_count) or not all(row["spread"] < COLLAPSED_SPREAD for row in self.history[-5:]):
            self._message = ""
        elif not self._message:
            self._message = (
                f"The embeddings have collapsed to a point by step {self.step}: the triplet loss equals the "
                "margin, with every triplet active. Train again with a lower learning_rate= or weight_decay=."
            )
            warnings.warn(self._message, WorkbenchWarning, stacklevel=2)

    def run(self, signals: list[int], device: torch.device, precision: str) -> None:
        step_count, first_step = self._recipe.steps, self.step
        check_interval = GPU_CHECK_INTERVAL if device.type == "cuda" else 1
        start_time = save_time = report_time = time.monotonic()
        self._write_progress("running")
        with create_progress_bar("Training", step_count, "steps", initial=first_step) as bar:
            for batch in self._source.iter_batches(first_step, device):
                terms = self._train_step.run(batch, self.step)
                self.step += 1
                bar.update()
                now, is_stopping = time.monotonic(), False
                is_save_due = bool(self._checkpoint_every and self.step % self._checkpoint_every == 0)
                if is_save_due or self.step % check_interval == 0:
                    is_save_due |= not self._checkpoint_every and now - save_time > CHECKPOINT_SECONDS
                    is_stopping = bool(signals) or self._directory.stop_file.exists()
                    flags = torch.tensor([[not terms["loss"].isfinite(), is_stopping, is_save_due]], device=device)
                    has_diverged, is_stopping, is_save_due = gather(flags.int()).any(0).tolist()
                    if has_diverged:
                        raise self._make_divergence_error()
                self._record_history(terms, device, precision)
                if is_stopping:
                    break
                if is_save_due:
                    self._save_checkpoint()
                    save_time = time.monotonic()
                if now - report_time > 1:
                    seconds_per_step = (now - start_time) / (self.step - first_step)
                    self._write_progress("running", seconds_per_step * (step_count - self.step))
                    report_time = now
        self._save_checkpoint()
        self._write_progress("finished" if self.step == step_count else "stopped")


def _create_trainer(
    directory: RunDirectory, network: nn.Module, losses: Mapping[str, ExtraLoss], device: torch.device, precision: str
) -> Trainer:
    record = directory.read_record()
    seed, recipe, options = record["seed"], Recipe(**record["recipe"]), record["options"]
    model = restore_model(*read_tensors(directory.model_file, "model"), network)
    model = replace(model, initial_level=Level.RETRAINED, departures=record["departures"])
    source: BatchSource
    if "population" in record["data"]:
        source = GeneratedBatches(Population(**record["data"]["population"]), recipe, seed)
    else:
        walks = directory.open_walks("training")
        source = StoredBatches(walks, walks.index["subject"].values, recipe, seed)
        model = model.add_training_subjects(walks.index, Level.RETRAINED)
    if options["activation_checkpointing"] and (enable := getattr(model.network, "set_grad_checkpointing", None)):
        enable()
    step = TrainStep(model.network, source, recipe, seed=seed, device=device, precision=precision, losses=losses)
    validation = directory.open_walks("validation") if record["validation"] else None
    return Trainer(model, step, source, directory, validation, options["checkpoint_every"])


def run_training(directory: RunDirectory, network: nn.Module, losses: Mapping[str, ExtraLoss], device: Device) -> None:
    """Train a copy of ``network``, with the directory's weights, until it finishes, is stopped or fails."""
    (rank, world_size), record, device = get_rank_and_world_size(), directory.read_record(), resolve_device(device)
    precision, trainer = resolve_precision(device, record["options"]["precision"]), None
    with ExitStack() as stack:
        if rank == 0:
            stack.enter_context(directory.acquire_lock())
        signals = stack.enter_context(_defer_signals())
        stack.enter_context(fork_seeded_rng(record["seed"], device))
        try:
            with translate_memory_errors(OUT_OF_MEMORY_ADVICE):
                trainer = _create_trainer(directory, network, losses, device, precision)
                with configure_backend(device, precision, autotune=record["recipe"].get("compile", False)):
                    trainer.run(signals, device, precision)
        except Exception as error:
            if rank == 0:
                with suppress(WorkbenchError):  # a full disk must not hide the first error
                    latest = {"step": trainer.saved_step, "history": trainer.history} if trainer else {}
                    failure = {"state": "failed", "message": str(error)}
                    directory.write_progress(directory.read_progress() | latest | failure)
            raise
    if world_size > 1:
        torch.distributed.barrier()
