"""The results of preprocessing: clips, report records, and their compressed form for the store."""

import hashlib
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from workbench.data.alignment import Pixels

UNREADABLE = "unreadable"  # the code of a failed read, whose result is never cached


@dataclass
class ReportRecord:
    """One row of ``Walks.report``."""

    path: str
    action: str  # "dropped", "repaired" or "kept"
    reason: str  # display text
    code: str = ""  # the category of the reason, in snake_case and without counts


@dataclass
class Clip:
    """An aligned sequence. Its labels are parsed from ``path`` and from ``sample``, one of its file names."""

    path: str
    frames: Pixels
    sample: str = ""
    extras: dict[str, Any] = field(default_factory=dict)


@dataclass
class Prepared:
    """The result of preprocessing one directory, archive or video."""

    clips: list[Clip] = field(default_factory=list)
    notes: list[ReportRecord] = field(default_factory=list)
    previews: dict[str, bytes] = field(default_factory=dict)


@dataclass
class StoredClip:
    """A clip without its pixels."""

    path: str
    sample: str
    frame_count: int
    digest: int  # of the pixels: their key in the store, and equal for equal clips in any store
    extras: dict[str, Any]


@dataclass
class Packed:
    """The results of one unit of work, with the pixels compressed."""

    cache_key: str
    clips: list[tuple[StoredClip, bytes]] = field(default_factory=list)
    notes: list[ReportRecord] = field(default_factory=list)
    previews: dict[str, bytes] = field(default_factory=dict)


def pack(cache_key: str, parts: Iterable[Prepared]) -> Packed:
    """Hash and compress the clips of ``parts``. Workers call this, so that compression runs in parallel."""
    packed = Packed(cache_key)
    for prepared in parts:
        for clip in prepared.clips:
            pixels = clip.frames.tobytes()
            digest = int.from_bytes(hashlib.sha256(pixels).digest()[:8], signed=True)
            stored_clip = StoredClip(clip.path, clip.sample, len(clip.frames), digest, clip.extras)
            compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)  # on silhouettes, faster and smaller than the default
            packed.clips.append((stored_clip, compressor.compress(pixels) + compressor.flush()))
        packed.notes += prepared.notes
        packed.previews |= prepared.previews
    return packed
