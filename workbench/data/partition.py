"""OpenGait's partition files, which list the training subjects, the test subjects and, for Gait3D, the probes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from workbench.core.errors import WorkbenchError, format_items
from workbench.core.files import PathLike, make_read_error, resolve_existing_path

Partition = PathLike | Mapping[str, Sequence[str]]


def read_partition(partition: Partition) -> dict[str, list[str]]:
    """Return the validated TRAIN_SET, TEST_SET and PROBE_SET of a JSON file or a mapping."""
    content: object = partition
    if not isinstance(partition, Mapping):
        try:
            content = json.loads(resolve_existing_path(partition).read_bytes())
        except OSError as error:
            raise make_read_error(partition, error) from error
        except ValueError as error:
            raise WorkbenchError(f"{partition} is not valid JSON ({error}). Correct it, or copy it again.") from error
    if not isinstance(content, Mapping) or not {"TRAIN_SET", "TEST_SET"} <= set(content):
        raise WorkbenchError("partition must be a JSON object with TRAIN_SET and TEST_SET, each a list of subjects.")
    subsets = {key: content.get(key, []) for key in ("TRAIN_SET", "TEST_SET", "PROBE_SET")}
    for key, names in subsets.items():
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise WorkbenchError(f'The partition\'s {key} must be a list of strings with leading zeros, such as "001".')
    if overlap := sorted(set(subsets["TRAIN_SET"]) & set(subsets["TEST_SET"])):
        raise WorkbenchError(
            f"The partition has {format_items(overlap)} in both TRAIN_SET and TEST_SET. Keep each in one."
        )
    return {key: list(names) for key, names in subsets.items()}


def make_probe_key(path: str) -> str:
    """Return a sequence's name as PROBE_SET spells it: ``subject-type-view``."""
    return "-".join(path.split("/")[-3:])


def apply_partition(
    partition: dict[str, list[str]], rows: Sequence[dict[str, Any]], probe_keys: Sequence[str]
) -> list[str]:
    """Add ``split`` to each row, and ``role`` if probes are listed. Return the listed names that no row has."""
    splits = dict.fromkeys(partition["TRAIN_SET"], "train") | dict.fromkeys(partition["TEST_SET"], "test")
    probes = set(partition["PROBE_SET"])
    # GREW's unlabelled probes are listed under the name of their directory.
    subjects = [labels["subject"] or labels.get("role", "") for labels in rows]
    for noun, expected, actual in (("subjects", set(splits), subjects), ("probes", probes, probe_keys)):
        if expected and expected.isdisjoint(actual):
            raise WorkbenchError(
                f"None of the partition's {noun} ({format_items(sorted(expected), 3)}) is in the data "
                f"({format_items(dict.fromkeys(actual), 3)}). Use the partition file made for this data set."
            )
    for labels, subject, key in zip(rows, subjects, probe_keys, strict=True):
        labels["split"] = splits.get(subject, "")
        if key in probes:
            labels["role"] = "probe"
        elif probes:
            labels["role"] = "gallery" if labels["split"] == "test" else "train"
    return sorted((set(splits) - set(subjects)) | (probes - set(probe_keys)))
