"""Which prompts are selected, by which walks, and how much information that selection carries."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy.special import rel_entr

from workbench.core.errors import WorkbenchError
from workbench.core.labels import encode_labels, get_unique_labels
from workbench.core.validation import validate_choice

SHUFFLE_COUNT = 8


def label_choice(similarity: NDArray[np.float32], chosen: NDArray[np.int64]) -> xr.Dataset:
    part_count, pool_size = similarity.shape[-2:]
    used = np.zeros(similarity.shape, bool)
    np.put_along_axis(used, chosen, True, axis=-1)
    dims = ("sequence", "part", "prompt")
    variables = {"chosen": ((*dims[:2], "rank"), chosen), "used": (dims, used), "similarity": (dims, similarity)}
    axes = {"part": np.arange(part_count), "prompt": np.arange(pool_size), "rank": np.arange(chosen.shape[-1]) + 1}
    return xr.Dataset(variables, axes)


def _encode_groups(prompts: xr.Dataset, by: str) -> tuple[list[str], NDArray[np.intp]]:
    if not isinstance(prompts, xr.Dataset) or "used" not in prompts:
        raise WorkbenchError("Expected the result of trace.prompts().")
    validate_choice("label", by, [str(name) for name, label in prompts.coords.items() if label.dims == ("sequence",)])
    labels = get_unique_labels(values := prompts[by].values)
    return labels, encode_labels(values, labels)


def _count_selections(prompts: xr.Dataset, groups: NDArray[np.intp]) -> NDArray[Any]:
    """Return counts of shape (group, part, prompt)."""
    membership = groups == np.arange(groups.max() + 1)[:, None]
    return np.tensordot(membership.astype(np.float32), prompts["used"].values.astype(np.float32), 1)


def compute_information(prompts: xr.Dataset, untrained: xr.Dataset | None, by: str) -> xr.DataArray:
    """Return the mutual information in bits between a label and a selected prompt, (source, part)."""
    groups, rng = _encode_groups(prompts, by)[1], np.random.default_rng(0)

    def compute_bits(source: xr.Dataset, grouping: NDArray[np.intp]) -> NDArray[Any]:
        # All parts at once: scikit-learn's mutual_info_score takes one table a call, too slow for a slider.
        counts = _count_selections(source, grouping).astype(float)
        joint = counts / np.maximum(counts.sum((0, 2), keepdims=True), 1)
        return rel_entr(joint, joint.sum(0, keepdims=True) * joint.sum(2, keepdims=True)).sum((0, 2)).clip(0) / np.log(
            2
        )

    rows = {"this model": compute_bits(prompts, groups)}
    if untrained is not None:
        rows["untrained network"] = compute_bits(untrained, groups)
    shuffles = [compute_bits(prompts, rng.permutation(groups)) for _ in range(SHUFFLE_COUNT)]
    rows["shuffled labels"] = np.mean(shuffles, axis=0)
    axes = {"source": list(rows), "part": prompts["part"].values}
    return xr.DataArray(np.stack(list(rows.values())), axes, name="information", attrs={"by": by})
