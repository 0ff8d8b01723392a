"""Two-dimensional projections of embeddings."""

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray

from workbench.core.provenance import ResultType, get_provenance
from workbench.core.validation import validate_choice, validate_integer
from workbench.retrieval.embeddings import validate_embeddings

MIN_UMAP_ROW_COUNT = 5
UMAP_COMPONENT_COUNT = 50


def _compute_pca(rows: NDArray[np.float32], component_count: int, seed: int) -> NDArray[np.float32]:
    """Return the leading principal components, padded with zeros to at least two columns."""
    from sklearn.decomposition import PCA

    if not (rows != rows[0]).any():
        return np.zeros((len(rows), 2), np.float32)
    pca = PCA(min(component_count, *rows.shape), svd_solver="randomized", iterated_power=3, random_state=seed)
    components = pca.fit_transform(rows)
    return np.pad(components, ((0, 0), (0, max(2 - components.shape[1], 0))))


def _compute_umap(rows: NDArray[np.float32], seed: int) -> NDArray[np.float32]:
    thread_count = torch.get_num_threads()
    from umap import UMAP

    umap = UMAP(n_neighbors=min(15, len(rows) - 1), init="pca", random_state=seed, n_jobs=1, compatibility_layout=True)
    try:
        return umap.fit_transform(rows)
    finally:
        torch.set_num_threads(thread_count)  # importing umap resets the OpenMP pool that numba shares with torch


def project(embeddings: xr.DataArray, *, method: str = "pca", seed: int = 0) -> xr.DataArray:
    """Project embeddings onto a plane.

    Parameters
    ----------
    embeddings
        The embeddings. Their parts are concatenated.
    method
        ``"pca"`` or ``"umap"``. UMAP compiles for half a minute on its first use, and under five rows PCA replaces it.
    seed
        The seed of either method.

    Returns
    -------
    A DataArray (sequence, axis) with the embeddings' labels. Its ``projection`` attribute names the method used.

    Examples
    --------
    >>> wb.project(wb.embeddings([[0, 1, 0], [0, 2, 1], [5, 1, 3]], subject=["a", "a", "b"])).shape
    (3, 2)
    """
    validate_choice("method", method, ("pca", "umap"))
    seed = validate_integer("seed", seed, 0)
    embeddings = validate_embeddings(embeddings)
    rows = embeddings.values.reshape(len(embeddings), -1).astype(np.float32, copy=False)
    if method == "umap" and len(rows) >= MIN_UMAP_ROW_COUNT:
        points = _compute_umap(_compute_pca(rows, UMAP_COMPONENT_COUNT, seed), seed)
    else:
        method, points = "pca", _compute_pca(rows, 2, seed)
    attributes = {"projection": method}
    projection = xr.DataArray(points, embeddings["sequence"].coords, ("sequence", "axis"), "projection", attributes)
    return get_provenance(embeddings).attach(projection, ResultType.PROJECTION)
