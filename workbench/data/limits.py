"""Size limits on input. All are far above real use."""

from workbench.core.errors import WorkbenchError

MAX_FRAME_SIDE = 8192
MAX_SEQUENCE_FRAMES = 100_000
MAX_FILE_BYTES = 2 << 30
MAX_ARCHIVE_EXPANSION = 1000
MAX_ARCHIVE_NESTING = 3
# Up to this extracted size the expansion ratio is not limited, because blank bitmaps exceed it.
MAX_UNCHECKED_EXTRACTED_BYTES = 256 << 20


def validate_frame_size(name: str, height: int, width: int) -> None:
    if max(height, width) > MAX_FRAME_SIDE:
        raise WorkbenchError(
            f"{name} is {width} x {height} pixels; the limit is {MAX_FRAME_SIDE} a side. Scale it down first."
        )


def validate_frame_count(name: str, frame_count: int) -> None:
    if frame_count > MAX_SEQUENCE_FRAMES:
        raise WorkbenchError(
            f"{name} has {frame_count:,} frames; the limit is {MAX_SEQUENCE_FRAMES:,}. Split it into shorter sequences."
        )


def validate_file_size(name: str, byte_count: int) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise WorkbenchError(
            f"{name} has {byte_count:,} bytes; the limit for an image or pickle is {MAX_FILE_BYTES:,}. "
            "Remove or split it."
        )


def validate_archive_expansion(name: str, archive_bytes: int, extracted_bytes: int) -> None:
    if extracted_bytes > max(MAX_UNCHECKED_EXTRACTED_BYTES, archive_bytes * MAX_ARCHIVE_EXPANSION):
        raise WorkbenchError(
            f"{name} expands more than {MAX_ARCHIVE_EXPANSION} times, which is the limit for an archive. "
            "If you trust it, extract it and load the directory."
        )


def validate_archive_depth(name: str, depth: int) -> None:
    if depth >= MAX_ARCHIVE_NESTING:
        raise WorkbenchError(f"{name} is nested in {depth} archives, which is the limit. Extract the outer ones first.")
