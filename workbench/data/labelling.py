"""Label each prepared clip from its path."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from natsort import natsorted

from workbench.core.labels import LABELS
from workbench.data.datasets import guess_layout, make_layout_error
from workbench.data.layouts import Labels, Layout
from workbench.data.records import ReportRecord, StoredClip

Rows = list[tuple[StoredClip, dict[str, Any]]]
# Directory names that are never a subject's: those above the subjects, and those below them.
CONTAINER_NAME = re.compile(
    r"(my|raw|all)?[ _-]?(data([ _-]?set)?|study|gait|kth|walking|walks|videos?|clips|masks|frames|images|sils?"
    r"|silhouettes?|subjects|people|train(ing)?|val(idation)?|test(ing)?|probe|gallery)",
    re.IGNORECASE,
)
SESSION_NAME = re.compile(
    r"(mon|tues|wednes|thurs|fri|satur|sun)day|morning|afternoon|evening|(in|out)doors?|front|back|side|left|right"
    r"|normal|bag|coat|\d{4}-\d\d-\d\d|(day|week|session|visit|trial|take|walk|seq|view|cam(era)?|nm|bg|cl)[ _-]?\d+",
    re.IGNORECASE,
)


class Labelling(NamedTuple):
    layout: Layout
    rows: Rows  # in the natural order of their labels
    unmatched_paths: list[str]  # clips whose paths do not follow the layout
    dataset: str | None  # the declared name, if the clips are part of that data set
    records: list[ReportRecord]  # clips that were dropped for another reason


def _parse_plain_paths(paths: Sequence[str], root_name: str) -> list[Labels]:
    """Label ``subject/.../frames`` paths, below any top directories that only contain the subjects."""
    levels = [path.split("/") for path in paths]
    depth = 0
    # At least two levels remain, for the subject and the take.
    while min(map(len, levels)) > depth + 2 and len({parts[depth] for parts in levels}) == 1:
        name, children = levels[0][depth], {parts[depth + 1] for parts in levels}
        depth += 1
        is_container = name == root_name or CONTAINER_NAME.fullmatch(name)
        if is_container or (len(children) > 1 and not all(map(SESSION_NAME.fullmatch, children))):
            levels, depth = [parts[depth:] for parts in levels], 0
    levels = [parts[1:] if len(parts) > 2 and parts[0] == parts[1] else parts for parts in levels]
    return [{"subject": parts[0], "take": "/".join(parts[1:])} for parts in levels]


def _prefer_directory_names(parsed: Sequence[Labels | None], plain: Sequence[Labels]) -> list[Labels | None]:
    """Rename subjects that file names give after their directories, if each has a directory of its own."""
    pairs = {
        (labels["subject"], directory["subject"] if directory["take"] else "")
        for labels, directory in zip(parsed, plain, strict=True)
        if labels
    }
    names = dict(pairs)
    is_one_to_one = len(pairs) == len(names) == len(set(names.values()))
    if not is_one_to_one or any(not name or CONTAINER_NAME.fullmatch(name) for name in names.values()):
        return list(parsed)
    return [labels and labels | {"subject": names[labels["subject"]]} for labels in parsed]


def _label_video_clip(clip: StoredClip, labels: Labels, root: Path, layout: Layout) -> dict[str, Any] | None:
    """Add a video's labels, or return None for a secondary walker in a video that is labelled as one subject's."""
    row: dict[str, Any] = labels | {"video": hashlib.sha256(os.fsencode(root / clip.extras["video"])).hexdigest()[:12]}
    is_named_by_file = not layout.paths and not labels["take"]  # "clip.mp4" may or may not be a subject's name
    if is_named_by_file:
        row["named_by"] = "file"
    if "walker" in clip.extras:
        if not is_named_by_file:
            return None
        row["subject"] += f" (walker {clip.extras['walker']})"
    # A standard data set's protocol selects by take, so its takes stay as they are spelt.
    if not (layout.standard and labels.get("take")):
        row["take"] = ".".join(filter(None, [labels.get("take"), str(clip.extras["crossing"])]))
    return row


def label_clips(clips: Sequence[StoredClip], root: Path, layout: Layout | None) -> Labelling:
    """Label the clips of the source ``root`` under ``layout``, or under the layout that their paths suggest."""
    clips = natsorted(clips, key=lambda clip: (clip.path, clip.sample))
    paths = [clip.extras.get("video", clip.path) for clip in clips]
    # The source's name counts as a level, for a source that is one subject's directory or GREW's train directory.
    locations = [(f"{root.name}/{path}".rstrip("/"), clip.sample) for path, clip in zip(paths, clips, strict=True)]
    is_guessed, layout = layout is None, layout or guess_layout(locations)

    def parse_plain_paths() -> list[Labels]:
        stems = (
            path.rpartition(".")[0] if "video" in clip.extras else path for path, clip in zip(paths, clips, strict=True)
        )
        return _parse_plain_paths([stem or root.name for stem in stems], root.name.partition(".")[0])

    parsed: Sequence[Labels | None]
    parsed = [layout.parse_labels(*location) for location in locations] if layout.paths else parse_plain_paths()
    if is_guessed and layout.paths and not layout.standard and all("video" in clip.extras for clip in clips):
        parsed = _prefer_directory_names(parsed, parse_plain_paths())

    rows, unmatched_paths, records = Rows(), [], []
    for clip, labels in zip(clips, parsed, strict=True):
        if labels is None:
            unmatched_paths.append(clip.path)
        elif row := _label_video_clip(clip, labels, root, layout) if "crossing" in clip.extras else labels:
            extras = {name: value for name, value in clip.extras.items() if name not in ("video", "crossing", "walker")}
            split = layout.split(labels) if layout.split else ""
            rows.append((clip, row | extras | ({"split": split} if split else {})))
        else:
            reason = (
                f"walker {clip.extras['walker']} is not the video's main walker, so is not labelled "
                f"{labels['subject']!r}; load the video by itself to get every walker"
            )
            records.append(ReportRecord(clip.path, "dropped", reason, "secondary_walker"))
    if not rows:
        raise make_layout_error(layout, [f"{clip.path}/{clip.sample}" for clip in clips])
    rows = natsorted(rows, key=lambda row: [row[1].get(label, "") for label in LABELS])
    dataset = layout.identify_dataset([labels for _, labels in rows], is_guessed=is_guessed)
    return Labelling(layout, rows, unmatched_paths, dataset, records)
