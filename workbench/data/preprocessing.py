"""Convert one unit of a source to aligned clips. This module runs in the workers."""

import re
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import numpy as np
from natsort import natsort_keygen
from numpy.typing import NDArray

from workbench.data import decoding
from workbench.data.alignment import (
    ALIGNED_SHAPES,
    Pixels,
    align,
    crop_rows,
    is_aligned,
    remove_specks,
    resize_to_standard,
)
from workbench.data.decoding import DecodingError
from workbench.data.filesystem import Entry, join_path
from workbench.data.limits import validate_archive_depth, validate_frame_count, validate_frame_size
from workbench.data.records import UNREADABLE, Clip, Packed, Prepared, ReportRecord, pack
from workbench.data.sources import Unit, UnreadableFileError, get_file_kind, open_archive
from workbench.data.video.extraction import prepare_video
from workbench.data.video.segmenters import Segmenter

if TYPE_CHECKING:  # it imports xarray, which would slow the start of each worker
    from workbench.data.layouts import Layout

# Increment when preprocessing gives different pixels, so that cached units are prepared again.
PREPROCESSING_VERSION = 2
MIN_GAIT_FRAMES = 5
ALIGNMENT_SAMPLE_FRAMES = 8
REALIGNED, NO_DATA = "realigned", "directory_without_data"
REPAIR_REASONS = {
    "inverted": "dark figure on white inverted",
    "specks_removed": "specks removed",
    REALIGNED: "the size is standard but the figure is not centred at full height, so it was realigned",
}
NATURAL_SORT_KEY = natsort_keygen()


@dataclass(frozen=True)
class Options:
    clean: bool = True
    segmenter: Segmenter | None = None
    segmenter_key: str = ""
    pattern: "Layout | None" = None


def _make_dropped_record(path: str, error: DecodingError | OSError) -> ReportRecord:
    if isinstance(error, OSError):
        return ReportRecord(path, "dropped", f"could not be read: {error.strerror or error}", UNREADABLE)
    return ReportRecord(path, "dropped", error.reason, error.code)


def prepare_clip(
    path: str, readers: Iterable[tuple[str, Callable[[], NDArray[Any]]]], *, clean: bool, aligned: bool | None = None
) -> Prepared:
    """Read and align frames one at a time, from (name, reader) pairs. ``aligned=None`` detects aligned input."""
    records: list[ReportRecord] = []
    repair_counts: Counter[str] = Counter()

    def iter_masks() -> Iterator[tuple[str, Pixels]]:
        for name, read_image in readers:
            try:
                is_lossy = name.lower().endswith((".jpg", ".jpeg"))
                mask, is_inverted = decoding.convert_to_mask(read_image(), is_lossy=is_lossy)
            except (DecodingError, OSError) as error:
                records.append(_make_dropped_record(name, error))
            else:
                repair_counts["inverted"] += is_inverted
                yield name, mask

    masks = iter_masks()
    first_masks = list(islice(masks, ALIGNMENT_SAMPLE_FRAMES))
    if aligned is None:
        aligned = is_aligned([mask for _, mask in first_masks])
    frames, blank_names = [], []
    for name, mask in chain(first_masks, masks):
        frame: Pixels | None
        if aligned and mask.shape == first_masks[0][1].shape:
            frame = resize_to_standard(mask) if mask.any() else None
        else:
            has_aligned_shape = mask.shape in ALIGNED_SHAPES
            if clean:
                mask, speck_count = remove_specks(crop_rows(mask))
                repair_counts["specks_removed"] += speck_count > 0
            frame = align(mask)
            repair_counts[REALIGNED] += has_aligned_shape and frame is not None
        if frame is None:
            blank_names.append(name)
        else:
            frames.append(frame)

    for code, count in (+repair_counts).items():
        records.append(ReportRecord(path, "repaired", f"{REPAIR_REASONS[code]} in {count} frames", code))
    if not frames:
        reason = "all its frames are blank or too small to hold a person" if blank_names else "it has no usable frames"
        return Prepared(notes=[*records, ReportRecord(path, "dropped", reason, "no_usable_frames")])
    records += [ReportRecord(name, "dropped", "blank frame", "blank_frame") for name in blank_names]
    if len(frames) < MIN_GAIT_FRAMES:
        reason = f"only {len(frames)} frames: too short to show a gait"
        records.append(ReportRecord(path, "kept", reason, "short_sequence"))
    return Prepared([Clip(path, np.stack(frames), sample=first_masks[0][0].rpartition("/")[2])], records)


def prepare_arrays(path: str, frames: decoding.Frames, *, clean: bool, name: str, aligned: bool | None) -> Prepared:
    """Align frames that are in memory. The report calls them ``name[0]``, ``name[1]`` and so on."""
    readers = ((f"{name}[{index}]", partial(np.asarray, frame)) for index, frame in enumerate(frames))
    return prepare_clip(path, readers, clean=clean, aligned=aligned)


def _list_files(unit: Unit, options: Options) -> list[Entry]:
    """Return the unit's files in natural order, restricted to those that match the pattern if any does."""
    entries = [entry for entry in unit.tree.list_entries(unit.tree_path) if get_file_kind(entry.name) == unit.kind]
    if options.pattern:
        entries = [entry for entry in entries if options.pattern.parse_labels(unit.path, entry.name)] or entries
    is_zero_padded = len({re.sub(r"\d", "0", entry.name) for entry in entries}) == 1
    return sorted(entries) if is_zero_padded else sorted(entries, key=lambda entry: NATURAL_SORT_KEY(entry.name))


def _prepare_images(unit: Unit, options: Options) -> Iterator[Prepared]:
    def read_image(entry: Entry) -> NDArray[Any]:
        return decoding.decode_image(join_path(unit.path, entry.name), unit.read_entry(entry))

    validate_frame_count(unit.path, unit.size)
    # A pattern that parses labels from file names can find several sequences in one directory.
    sequences: dict[str, list[Entry]] = {}
    for entry in _list_files(unit, options):
        labels = options.pattern and options.pattern.parse_labels(unit.path, entry.name)
        sequences.setdefault(repr(labels), []).append(entry)
    for entries in sequences.values():
        readers = ((join_path(unit.path, entry.name), partial(read_image, entry)) for entry in entries)
        yield prepare_clip(unit.path, readers, clean=options.clean)


def _prepare_pickles(unit: Unit, options: Options) -> Iterator[Prepared]:
    entries = {entry.name: entry for entry in _list_files(unit, options)}
    arrays = {}
    for name in decoding.filter_silhouette_names(list(entries)):
        try:
            arrays[name] = decoding.decode_pickle(join_path(unit.path, name), unit.read_entry(entries[name]))
        except (DecodingError, OSError) as error:
            yield Prepared(notes=[_make_dropped_record(join_path(unit.path, name), error)])
    if arrays:
        name = decoding.select_silhouette_pickle(unit.path, arrays)
        frames = arrays[name]
        validate_frame_count(unit.path, len(frames))
        validate_frame_size(unit.path, *frames[0].shape)
        aligned = frames[0].shape in ALIGNED_SHAPES
        prepared = prepare_arrays(
            unit.path, frames, clean=options.clean, name=join_path(unit.path, name), aligned=aligned
        )
        for clip in prepared.clips:
            clip.sample = name
        yield prepared


def prepare_unit(cache_key: str, unit: Unit, options: Options) -> Packed:
    """Prepare ``unit``. A video appends the segmenter's key to ``cache_key``; a read error makes it unique."""
    kinds = set()

    def iter_results(unit: Unit, depth: int) -> Iterator[Prepared]:
        kinds.add(unit.kind)
        try:
            match unit.kind:
                case "frames":
                    yield from _prepare_images(unit, options)
                case "pickles":
                    yield from _prepare_pickles(unit, options)
                case "video":
                    with unit.open_as_path() as file:
                        yield prepare_video(file, unit.path, options.segmenter)
                case "archive":
                    validate_archive_depth(unit.path, depth)
                    with open_archive(unit) as members:
                        for member in members:
                            yield from iter_results(member, depth + 1)
                case _:
                    reason = "no silhouettes in this directory" if unit.sample else "empty directory"
                    yield Prepared(notes=[ReportRecord(unit.path, "dropped", reason, NO_DATA)])
        except UnreadableFileError as error:
            yield Prepared(notes=[_make_dropped_record(unit.path, error)])

    packed = pack(cache_key, iter_results(unit, depth=0))
    if "video" in kinds:
        packed.cache_key += options.segmenter_key
    if any(record.code == UNREADABLE for record in packed.notes):
        packed.cache_key = uuid.uuid4().hex
    return packed
