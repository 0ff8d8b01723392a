"""Create walks from files or arrays: find the units of a source, prepare those that changed, and label them."""

import hashlib
import pickle
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench.core.errors import WorkbenchError, format_items
from workbench.core.files import (
    PathLike,
    convert_to_path,
    get_cache_directory,
    make_read_error,
    remove_stale_temporary_paths,
    resolve_existing_path,
)
from workbench.core.labels import convert_labels, get_nonempty_labels
from workbench.core.validation import validate_choice
from workbench.data.datasets import format_supported_layouts, get_protocols, make_layout_error, resolve_layout
from workbench.data.filesystem import Directory, Entry, join_path
from workbench.data.labelling import label_clips
from workbench.data.layouts import Layout
from workbench.data.limits import validate_archive_depth, validate_frame_count, validate_frame_size
from workbench.data.partition import Partition, apply_partition, make_probe_key, read_partition
from workbench.data.preprocessing import (
    NO_DATA,
    PREPROCESSING_VERSION,
    REALIGNED,
    Options,
    prepare_arrays,
    prepare_unit,
)
from workbench.data.records import UNREADABLE, Packed, ReportRecord, StoredClip, pack
from workbench.data.sources import (
    Unit,
    UnreadableFileError,
    get_file_kind,
    iter_units,
    make_file_unit,
    open_archive,
    remove_archive_suffix,
)
from workbench.data.store import (
    LabelledClips,
    Store,
    compute_cache_key,
    is_store,
    open_locked_store,
    update_store,
    write_catalogue,
)
from workbench.data.video.segmenters import POSE, Segmenter, compute_segmenter_key, prefetch_weights, resolve_segmenter
from workbench.data.walks import Walks, get_function_name

# A larger archive is opened in the main process, so that its members are distributed over the workers.
MAX_WORKER_ARCHIVE_BYTES = 64 << 20
# Increment when the same clips get different labels, so that cached stores are labelled again.
CATALOGUE_VERSION = 2
# Release 0.1 hashed the segmenter into the key of every unit. This is its hash of the default.
NO_SEGMENTER_KEY = hashlib.sha256(pickle.dumps((None, None), protocol=5)).hexdigest()


def load(
    source: PathLike,
    *,
    layout: str | None = None,
    pattern: str | None = None,
    partition: Partition | None = None,
    clean: bool = True,
    segmenter: Segmenter | None = None,
    out: PathLike | None = None,
    workers: int | None = None,
) -> Walks:
    """Read silhouettes or videos into a prepared store, or reopen a store.

    A repeated call prepares only what changed. A call that fails leaves the store as it was.

    Parameters
    ----------
    source
        A directory, a zip or tar archive, a video, or the ``path`` of earlier walks.
    layout
        The name of a data set's directory layout, such as ``"casia-b"`` or ``"plain"``. By default it is detected.
    pattern
        How any other tree encodes its labels, such as ``"{subject}/{view}/{take}"``.
    partition
        OpenGait's JSON file, or its content, with the training subjects, test subjects and probes.
    clean
        Remove specks before alignment. With ``False``, the pixels are those of the standard alignment.
    segmenter
        For videos: ``"pose"`` (the default), ``"background-subtraction"``, or a function from an RGB frame to a mask.
    out
        The directory of the prepared store. By default it is in the user's cache.
    workers
        The number of parallel workers. By default, one for each core.

    Returns
    -------
    The walks. Their ``report`` lists what was dropped or repaired.

    Examples
    --------
    >>> path = wb.save(wb.data.demo()[:3], "three-walks")
    >>> len(wb.data.load(path))
    3
    """
    root = resolve_existing_path(source)
    subsets = None if partition is None else read_partition(partition)
    resolved_segmenter = resolve_segmenter(segmenter)
    if is_store(root):
        if layout or pattern or segmenter is not None or out or not clean:
            raise WorkbenchError(f"{root} is already prepared. Load its source to prepare it with other options.")
        return _repartition(Walks.open(root), subsets) if subsets else Walks.open(root)

    remove_stale_temporary_paths(get_cache_directory("scratch"))
    resolved_layout = resolve_layout(layout, pattern)
    options = Options(clean, segmenter, compute_segmenter_key(segmenter), resolved_layout if pattern else None)
    units = _list_source_units(root)
    key_prefix = compute_cache_key(PREPROCESSING_VERSION, clean, pattern, NO_SEGMENTER_KEY)
    unit_keys = [unit.cache_key for unit in units]
    state = compute_cache_key(CATALOGUE_VERSION, key_prefix, options.segmenter_key, layout, subsets, unit_keys)
    # Release 0.1 set the last part if it was given a segmenter.
    source_keys = [compute_cache_key(root, layout, pattern, clean, flag) for flag in (False, True)]
    identity = {"source": source_keys[0], "state": state, "partition": compute_cache_key(subsets)}

    # In the cache, each segmenter and each split has its own store, so that no load changes the walks of another.
    name = f"{root.stem[:40]}-{source_keys[0][:12]}"
    if resolved_segmenter != POSE:
        name += f"-{compute_cache_key(options.segmenter_key)[:8]}"
    directory = convert_to_path(out).resolve() if out else get_cache_directory("walks") / name
    split_directory = directory.with_name(f"{name}-split-{identity['partition'][:8]}")
    if not out and is_store(split_directory):
        directory = split_directory

    with ExitStack() as stack:
        store = stack.enter_context(open_locked_store(directory))
        previous = store.get_header() or {}
        if out and previous and previous.get("source") not in source_keys:
            raise WorkbenchError(f"{directory} holds other prepared data. Pass another out=, or delete that directory.")
        if previous.get("state") == state and not store.get_cache_keys(pending_only=True):
            return Walks.open(directory)

        units, skipped_records = _filter_by_layout(list(_expand_archives(units, stack, root)), resolved_layout)
        _prepare_units(store, units, key_prefix, options, workers)
        rows, header, records = _label_store(store, root, resolved_layout, subsets, options)
        previous_walks = Walks.open(directory) if previous else None
        if read_errors := [record for record in store.get_unit_records() if record.code == UNREADABLE]:
            _validate_no_walks_lost(previous_walks, rows, read_errors)
            identity["state"] = ""  # the next load reads these files again
        if previous_walks and "split" not in previous_walks.index:  # format 1 did not record its partition
            previous.setdefault("partition", compute_cache_key(None))
        is_other_partition = previous.get("partition") != identity["partition"] and directory != split_directory
        if previous_walks and is_other_partition and _is_split_changed(previous_walks, rows):
            if out:
                raise WorkbenchError(
                    f"{directory} holds this source with another split. Pass another out=, or apply a partition to "
                    f"the prepared walks with wb.data.load({str(directory)!r}, partition=...)."
                )
            source_store, store = store, stack.enter_context(open_locked_store(split_directory))
            source_store.copy_units_to(store)
        write_catalogue(store, rows, header | identity, records + skipped_records)
        return Walks.open(store.directory)


def _list_source_units(root: Path) -> list[Unit]:
    if root.is_dir():
        units = list(iter_units(Directory(root)))
    elif get_file_kind(root.name) in ("video", "archive"):
        entry = Entry(root.name, root.stat().st_size, root.stat().st_mtime_ns)
        units = [make_file_unit(Directory(root.parent), "", entry)]
    else:
        raise WorkbenchError(
            f"{root} is not a directory, an archive or a video. Pass the directory that holds all the subjects; "
            "features and saved results open with wb.load."
        )
    if all(unit.kind == "empty" for unit in units):
        paths = format_items(join_path(unit.path, unit.sample) for unit in units if unit.path or unit.sample)
        cause = f"holds no silhouettes, videos or pickles. Found: {paths}" if paths else "is empty"
        raise WorkbenchError(f"{root} {cause}. Point at the directory of the data. {format_supported_layouts()}")
    return units


def _expand_archives(units: Iterable[Unit], stack: ExitStack, root: Path, depth: int = 0) -> Iterator[Unit]:
    """Replace large archives, and a source that is an archive, with their members. ``stack`` keeps them open."""
    units = list(units)
    is_root = depth == 0 and root.is_file()
    split_paths = [unit.path.split("/") for unit in units]
    directories = {"/".join(parts[:end]) for parts in split_paths for end in range(len(parts))}
    for unit in units:
        if unit.kind == "archive" and remove_archive_suffix(unit.path) in directories:
            continue  # already extracted in place
        if unit.kind == "archive" and (is_root or unit.size > MAX_WORKER_ARCHIVE_BYTES):
            validate_archive_depth(unit.path, depth)
            try:
                members = stack.enter_context(open_archive(unit, is_root=is_root))
            except UnreadableFileError as error:
                raise make_read_error(error.filename, error) from error
            yield from _expand_archives(members, stack, root, depth + 1)
        else:
            yield unit


def _make_mismatch_record(path: str, layout: Layout) -> ReportRecord:
    return ReportRecord(path, "dropped", f"its path does not follow {layout.example}", "layout_mismatch")


def _filter_by_layout(units: list[Unit], layout: Layout | None) -> tuple[list[Unit], list[ReportRecord]]:
    """Remove the units that an explicit layout cannot label, before any time is spent on them."""
    if layout is None or not layout.paths:
        return units, []
    # Archives are labelled after they are opened, and a pattern may name any one of a directory's pickles.
    unmatched = {
        unit.cache_key: unit
        for unit in units
        if unit.kind in ("frames", "video") and layout.parse_labels(unit.path, unit.sample) is None
    }
    if unmatched and len(unmatched) == sum(unit.kind != "empty" for unit in units):
        raise make_layout_error(layout, [join_path(unit.path, unit.sample) for unit in unmatched.values()])
    records = [_make_mismatch_record(unit.path, layout) for unit in unmatched.values()]
    return [unit for unit in units if unit.cache_key not in unmatched], records


def _prepare_units(store: Store, units: list[Unit], key_prefix: str, options: Options, workers: int | None) -> None:
    cached_keys, jobs = store.get_cache_keys(), {}
    has_pending_video = False
    for unit in units:
        key = key_prefix + unit.cache_key
        job = partial(prepare_unit, key, unit, options)
        # Only the results of videos depend on the segmenter. An archive is cached under the plain key if it has none.
        if unit.kind == "video" or (unit.kind == "archive" and key not in cached_keys):
            key += options.segmenter_key
        has_pending_video |= unit.kind == "video" and key not in cached_keys
        jobs[key] = job
    if has_pending_video:
        prefetch_weights(options.segmenter)
    # The caller's function may be neither thread-safe nor picklable.
    update_store(store, jobs, workers=1 if callable(options.segmenter) else workers, description="Preparing")


def _label_store(
    store: Store, root: Path, layout: Layout | None, subsets: dict[str, list[str]] | None, options: Options
) -> tuple[LabelledClips, dict[str, Any], list[ReportRecord]]:
    """Return the labelled clips, the catalogue's header, and the report records of labelling."""
    clips = store.get_clips()
    dropped = [record for record in store.get_unit_records() if record.action == "dropped"]
    if not clips:
        reasons = "; ".join(reason for reason, _ in Counter(record.reason for record in dropped).most_common(4))
        advice = format_supported_layouts()
        if any(record.code == UNREADABLE for record in dropped):
            advice = "Check the permissions of its files."
        elif all("video" in _make_placeholder(record.path).extras for record in dropped):
            advice = "Film the whole body, head to feet, for at least two steps."
        raise WorkbenchError(f"{root} gave no usable walks. Why: {reasons}. {advice}")
    labelling = label_clips(clips, root, layout)
    rows, layout = labelling.rows, labelling.layout
    records = [_make_mismatch_record(path, layout) for path in labelling.unmatched_paths] + labelling.records
    if subsets:
        keys = [make_probe_key(clip.path) for clip, _ in rows]
        for name in apply_partition(subsets, [labels for _, labels in rows], keys):
            records.append(ReportRecord(name, "dropped", "listed in the partition, but not in the data", "not_in_data"))
    preparation = f"clean={options.clean}"
    if any("video" in clip.extras for clip in clips):
        segmenter = resolve_segmenter(options.segmenter)
        preparation += f", segmenter={get_function_name(segmenter) if callable(segmenter) else segmenter}"
    header = {
        "dataset": labelling.dataset or f"{root.name} {compute_cache_key(root)[:6]}",
        "layout": layout.name,
        "protocol": layout.protocol_name,
        "origin": "real",
        "preparation": preparation,
        "dropped_subjects": _find_dropped_subjects(clips, dropped, root, layout),
    }
    return rows, header, records


def _make_placeholder(record_path: str) -> StoredClip:
    """Return a clip without frames for the sequence that a report record's path belongs to."""
    path = re.sub(r"(#\d+|\[\d+\])$", "", record_path)  # a video's track, or a pickle's frame
    kind = get_file_kind(path)
    if kind == "video":
        return StoredClip(f"{path}#1", "", 0, 0, {"video": path, "crossing": 1})
    directory, _, sample = path.rpartition("/") if kind in ("frames", "pickles") else (path, "", "")
    return StoredClip(directory, sample, 0, 0, {})


def _find_dropped_subjects(
    clips: list[StoredClip], dropped: list[ReportRecord], root: Path, layout: Layout
) -> list[str]:
    """Return the subjects that have dropped sequences and no others."""
    paths = {clip.path for clip in clips}
    candidates = (_make_placeholder(record.path) for record in dropped if record.code != NO_DATA)
    placeholders = {(clip.path, clip.sample): clip for clip in candidates if clip.path not in paths}
    if not placeholders:
        return []
    rows = label_clips([*clips, *placeholders.values()], root, layout).rows
    remaining = {labels["subject"] for clip, labels in rows if clip.frame_count}
    return get_nonempty_labels([labels["subject"] for _, labels in rows if labels["subject"] not in remaining])


def _validate_no_walks_lost(previous: Walks | None, rows: LabelledClips, read_errors: list[ReportRecord]) -> None:
    """Refuse to erase prepared walks during a load that could not read all of its files."""
    if previous and set(previous.index["path"].values) - {clip.path for clip, _ in rows}:
        raise WorkbenchError(
            f"{format_items([record.path for record in read_errors], 3)} {read_errors[0].reason}. The prepared walks "
            f"in {previous.path} are unchanged. Make the files readable or remove them, then load again."
        )


def _is_split_changed(previous: Walks, rows: LabelledClips) -> bool:
    """Return whether ``rows`` give any of the previous walks another ``split`` or ``role``."""
    table = previous.index.to_dataframe().reindex(columns=["path", "subject", "split", "role"], fill_value="")
    assignments = {(path, subject): (split, role) for path, subject, split, role in table.itertuples(index=False)}
    for clip, labels in rows:
        assignment = (labels.get("split", ""), labels.get("role", ""))
        if assignments.get((clip.path, labels["subject"]), assignment) != assignment:
            return True
    return False


def _repartition(walks: Walks, subsets: dict[str, list[str]]) -> Walks:
    """Return the walks with the partition's split. The store keeps its own."""
    index = walks.index
    rows = index[[name for name in ("subject", "role") if name in index]].to_dataframe().to_dict("records")
    apply_partition(subsets, rows, [make_probe_key(path) for path in index["path"].values])
    columns = {name: ("sequence", np.array([labels[name] for labels in rows])) for name in rows[0]}
    return Walks.from_index(index.assign(columns), walks.get_store_header())


def _convert_clip(name: str, clip: Any) -> list[NDArray[Any]]:
    if not hasattr(clip, "__len__") or not len(clip):
        raise WorkbenchError(f"{name} has no frames. Pass each clip as an array of shape (frames, height, width).")
    validate_frame_count(name, len(clip))
    frames = [np.asarray(frame) for frame in clip]
    for frame in frames:
        has_channels = frame.ndim == 3 and frame.shape[2] <= 4
        if not (frame.ndim == 2 or has_channels) or frame.dtype.kind not in "buif" or not frame.size:
            raise WorkbenchError(
                f"{name} has frames of shape {frame.shape} and dtype {frame.dtype}. "
                "Pass a list of clips, each a numeric array of shape (frames, height, width)."
            )
        validate_frame_size(name, *frame.shape[:2])
    return frames


def _prepare_array(cache_key: str, path: str, frames: list[NDArray[Any]], clean: bool) -> Packed:
    return pack(cache_key, [prepare_arrays(path, frames, clean=clean, name=path, aligned=None)])


def from_arrays(
    clips: Iterable[ArrayLike | Sequence[ArrayLike]],
    *,
    subject: ArrayLike,
    condition: ArrayLike | None = None,
    take: ArrayLike | None = None,
    view: ArrayLike | None = None,
    clean: bool = True,
    protocol: str = "general",
    dataset: str | None = None,
    origin: str = "unknown",
) -> Walks:
    """Create walks from masks in memory.

    Aligned clips keep their pixels. Others are aligned, which scales the foreground to the full height. To edit the
    pixels of existing walks without realigning them, use ``Walks.map_clips``.

    Parameters
    ----------
    clips
        Masks, each clip of shape (frames, height, width).
    subject, condition, take, view
        One label for each clip, or one for all of them.
    clean
        Remove specks before alignment.
    protocol
        The protocol that ``wb.evaluate`` follows by default, such as ``"casia-b"``.
    dataset
        A name for the data set. Pass the same name to calls whose subject labels refer to the same people.
    origin
        ``"real"``, ``"synthetic"`` or ``"unknown"``. Tables and figures state it.

    Returns
    -------
    The walks, in a store in the user's cache. Their ``report`` lists what was dropped or repaired.

    Examples
    --------
    >>> demo = wb.data.demo()
    >>> walks = wb.data.from_arrays([demo[0], demo[50]], subject=["ann", "bob"], origin="synthetic")
    >>> walks.subjects
    ['ann', 'bob']
    """
    validate_choice("protocol", protocol, get_protocols())
    validate_choice("origin", origin, ("real", "synthetic", "unknown"))
    arrays = [_convert_clip(f"Clip {index}", clip) for index, clip in enumerate(clips)]
    arguments = {"subject": subject, "condition": condition, "take": take, "view": view}
    columns = {name: convert_labels(name, values, len(arrays)).tolist() for name, values in arguments.items()}
    jobs, labels_by_path = {}, {}
    for index, frames in enumerate(arrays):
        digest = hashlib.sha256(repr((PREPROCESSING_VERSION, index, clean, frames[0].shape, frames[0].dtype)).encode())
        for frame in frames:
            digest.update(np.ascontiguousarray(frame).data)
        key, path = digest.hexdigest(), f"clip {index}"
        jobs[key] = partial(_prepare_array, key, path, frames, clean)
        labels_by_path[path] = {name: values[index] for name, values in columns.items()}
    content_key = compute_cache_key(list(jobs), columns, protocol, dataset)
    directory_key = compute_cache_key(CATALOGUE_VERSION, content_key, origin)
    with open_locked_store(get_cache_directory("walks") / f"arrays-{directory_key[:12]}") as store:
        if store.get_header() is None:
            update_store(store, jobs, workers=None, description="Preparing")
            clips_by_path, records = {clip.path: clip for clip in store.get_clips()}, store.get_unit_records()
            rows = [(clips_by_path[path], labels) for path, labels in labels_by_path.items() if path in clips_by_path]
            if not rows:
                reasons = format_items(sorted({record.reason for record in records})) or "clips is empty"
                raise WorkbenchError(f"No clip is usable: {reasons}. Pass masks of a white figure on black.")
            is_realigned = any(record.code == REALIGNED for record in records)
            dropped_subjects = set(columns["subject"]) - {labels["subject"] for _, labels in rows}
            header = {
                "dataset": dataset or f"arrays {content_key[:6]}",
                "layout": "plain",
                "protocol": protocol,
                "origin": origin,
                "preparation": f"clean={clean}, realigned" if is_realigned else f"clean={clean}",
                "dropped_subjects": get_nonempty_labels(list(dropped_subjects)),
            }
            write_catalogue(store, rows, header)
    return Walks.open(store.directory)
