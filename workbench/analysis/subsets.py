"""The part of a trace that settings should be chosen on, and the part that is small enough for a slider."""

import numpy as np

from workbench.analysis.trace import Trace
from workbench.core.labels import get_unique_labels
from workbench.retrieval.protocols import resolve_protocol

MAX_INTERACTIVE_VALUES = 20_000_000
MIN_SUBJECT_COUNT, MIN_VIEW_COUNT = 5, 3


def drop_training_subjects(trace: Trace) -> Trace:
    """Return the trace without the model's training subjects, if that leaves two subjects or more."""
    is_training = trace.model.find_training_rows(trace.index)
    return trace[~is_training] if is_training.any() and len(trace[~is_training].subjects) > 1 else trace


def _compute_size_ratio(trace: Trace) -> float:
    return float(trace.frames.sum()) * trace.features[0].size / MAX_INTERACTIVE_VALUES


def limit_subjects(trace: Trace) -> Trace:
    if (ratio := _compute_size_ratio(trace)) <= 1 or not trace.subjects:
        return trace
    return trace.sel(subject=trace.subjects[: max(int(len(trace.subjects) / ratio), MIN_SUBJECT_COUNT)])


def select_interactive_subset(trace: Trace) -> Trace:
    """Drop views, and then subjects, until the head runs in a fraction of a second."""
    views, ratio = get_unique_labels(trace.index["view"]), _compute_size_ratio(trace)
    if ratio > 1 and resolve_protocol(trace.index, None).by_view and len(views) > MIN_VIEW_COUNT:
        view_count = max(int(len(views) / ratio), MIN_VIEW_COUNT)
        indices = np.linspace(0, len(views) - 1, view_count + 2)[1:-1].round().astype(int)
        trace = trace.sel(view=[views[index] for index in indices])
    return limit_subjects(trace)
