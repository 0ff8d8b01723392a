"""The training run explorer."""

import threading
import time

from workbench import plot
from workbench.core.validation import validate_type
from workbench.explore.base import Explorer
from workbench.explore.controls import Options, State, control
from workbench.training.run import Run

POLL_INTERVAL_SECONDS = 1.0


class Training(Explorer):
    """Live curves of a run, with buttons that stop and resume it.

    Parameters
    ----------
    run
        The result of ``wb.train``, usually with ``background=True``.

    Attributes
    ----------
    show
        The control that selects the second figure: ``"health"``, ``"restarts"`` or ``"spread"``.

    Examples
    --------
    >>> walks = wb.data.demo().sel(subject=["001", "002"], view="090")
    >>> run = wb.train(walks, out="watched", steps=1, widths=(8, 8, 16), channels=16, batch=(2, 2), frames=(4, 4))
    >>> wb.explore.training(run).note
    'Finished at step 1 of 1...'
    """

    _history = State()

    @control("beside the losses")
    def show(self) -> Options:
        return Options(("health", "restarts", "spread"), "health")

    def __init__(self, run: Run) -> None:
        validate_type("run", run, Run, "the result of wb.train, or of wb.load on a run directory")
        self.run = run
        super().__init__()
        self._stop_button = self._add_button("Stop", self.stop)
        self._resume_button = self._add_button("Resume", self.resume)
        self.refresh()
        self._add_figure("losses", lambda: plot.training(self._history))
        self._add_figure("beside", lambda: plot.training(self._history, show=self.show))
        threading.Thread(target=self._poll_run, daemon=True).start()

    def _poll_run(self) -> None:
        while self.comm is not None and self._progress[0] != "finished" and self.run.path.exists():
            time.sleep(POLL_INTERVAL_SECONDS)
            if self.run.path.exists() and (self.run.state, self.run.step) != self._progress:
                self._run_callback(self.refresh)

    def refresh(self) -> None:
        """Read the run's state and history now. A background thread also does so every second."""
        with self._lock:
            state, step = self._progress = self.run.state, self.run.step
            self._history, time_remaining = self.run.history, self.run.time_remaining
            self._stop_button.disabled = state != "running"
            self._resume_button.disabled = state in ("running", "finished")
            progress = f"{state.capitalize()} at step {step:,} of {self._history.attrs['steps']:,}"
            if time_remaining is not None:
                progress += f", {time_remaining} left"
            self.note = f"{progress}. {self.run.message}"

    def stop(self) -> None:
        """Stop the run after it has written a checkpoint."""
        self.run.stop()
        self.refresh()

    def resume(self) -> None:
        """Resume the run in the background."""
        self.run.resume(background=True)
        self.refresh()
