"""GREW's submission file. Its probes have no labels, so only the owner's server can score them."""

import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from workbench.core.device import Device
from workbench.core.errors import WorkbenchError, format_items
from workbench.core.files import PathLike, validate_output_path, write_atomically
from workbench.data.protocols import match_roles
from workbench.retrieval.embeddings import validate_embeddings
from workbench.retrieval.search import search

RANK_COUNT = 20
PROBE_COUNT = 12_000


def grew_submission(
    embeddings: xr.DataArray, path: PathLike, *, partial: bool = False, overwrite: bool = False, device: Device = None
) -> Path:
    """Write the zip file that GREW's server scores.

    Parameters
    ----------
    embeddings
        Embeddings of GREW's whole test directory, with its probes and gallery.
    path
        The zip file to write.
    partial
        Allow a number of probes other than GREW's 12,000.
    overwrite
        Whether to replace an existing file.
    device
        The device that computes the distances. The default is the fastest available.

    Returns
    -------
    The path of the file.

    Examples
    --------
    >>> subjects, roles = [f"{number:05d}" for number in range(20)] + [""], ["gallery"] * 20 + ["probe"]
    >>> features = wb.embeddings([[number] for number in range(21)], subject=subjects, role=roles, take=range(21))
    >>> wb.grew_submission(features, "submission.zip", partial=True).name
    'submission.zip'
    """
    output_path = validate_output_path(path, overwrite)
    embeddings = validate_embeddings(embeddings)
    probes, gallery = embeddings[match_roles(embeddings, "probe")], embeddings[match_roles(embeddings, "gallery")]
    clip_names, subject_ids = probes["take"].values, gallery["subject"].values
    if not len(probes) or len(gallery) < RANK_COUNT:
        raise WorkbenchError(
            f"A submission needs GREW's probes and at least {RANK_COUNT} gallery entries; these embeddings have "
            f"{len(probes)} and {len(gallery)}. Embed the whole test directory."
        )
    if len(probes) != PROBE_COUNT and not partial:
        raise WorkbenchError(
            f"GREW has {PROBE_COUNT:,} probes and these embeddings have {len(probes):,}. See walks.report for the "
            "sequences that were dropped, or pass partial=True."
        )
    if duplicates := sorted(set(clip_names[pd.Index(clip_names).duplicated()])):
        raise WorkbenchError(f"Probe clips {format_items(duplicates)} appear more than once. Remove the copies.")
    if len(invalid_ids := np.unique(subject_ids[~np.strings.isdecimal(subject_ids)])):
        raise WorkbenchError(
            f"Gallery subjects must be GREW's numbers, not {format_items(invalid_ids)}. Load with layout='grew'."
        )
    nearest = search(probes, gallery, top=RANK_COUNT, device=device)["nearest"].values.astype(int)
    columns = [f"rank{rank}" for rank in range(1, RANK_COUNT + 1)]
    table = pd.DataFrame(nearest, pd.Index(clip_names, name="videoId"), columns)
    with (
        write_atomically(path, overwrite=overwrite) as temporary_path,
        zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        archive.writestr("submission.csv", table.to_csv(lineterminator="\n"))
    return output_path
