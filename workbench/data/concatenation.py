"""Join walks from several stores or data sets."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.labels import LABELS, get_nonempty_labels, make_sequence_names, qualify_subjects
from workbench.core.validation import validate_type
from workbench.data.store import Store
from workbench.data.walks import Walks, get_subject_keys

MIXED_ATTRIBUTES = {"layout": "plain", "protocol": "general", "origin": "mixed"}


def concat_walks(walks: Iterable[Walks]) -> Walks:
    """Join walks into one set. The pixels stay in their stores.

    Subjects of different data sets stay different: a name that several use becomes ``"<dataset>:<name>"``. Each data
    set keeps its own split. A label that an input lacks is empty on its rows, except ``role``, which is kept only if
    every input has it.

    Parameters
    ----------
    walks
        The inputs, in the order of the result's rows.

    Returns
    -------
    The joined walks. With several data sets, ``index`` has each row's ``dataset`` and ``source_subject``. If the
    protocols differ, the protocol is ``"general"``.

    Examples
    --------
    >>> demo = wb.data.demo()
    >>> first = wb.data.from_arrays([demo[0]], subject="ann", dataset="lab")
    >>> second = wb.data.from_arrays([demo[50], demo[99]], subject=["ann", "bob"], dataset="street")
    >>> wb.data.concat_walks([first, second]).subjects
    ['bob', 'lab:ann', 'street:ann']
    """
    inputs = [] if isinstance(walks, Walks) or not isinstance(walks, Iterable) else list(walks)
    for item in inputs:
        validate_type("Each item of walks", item, Walks, "a Walks, as wb.data.load returns")
    inputs = [item for item in inputs if len(item)]
    if not inputs:
        raise WorkbenchError("walks must be a list with at least one non-empty Walks: concat_walks([first, second]).")
    directories = list(dict.fromkeys(store.directory for item in inputs for store in item.stores))
    tables = []
    for item in inputs:
        table = item.index.to_dataframe().reset_index(drop=True)
        table["store"] = np.array([directories.index(store.directory) for store in item.stores])[table["store"]]
        table[["dataset", "source_subject"]] = get_subject_keys(item.index)
        table["source_digest"] = table.get("source_digest", table["digest"])
        tables.append(table)
    table = pd.concat(tables, ignore_index=True)
    datasets = table["dataset"].unique()
    table["subject"] = qualify_subjects(
        table["source_subject"].to_numpy(str), table["dataset"].to_numpy(str), table["source_digest"].to_numpy()
    )
    if len(datasets) > 1 or "split" in table:
        table["split"] = _fill_splits(table)
    if len(datasets) == 1:
        table = table.drop(columns=["dataset", "source_subject"])
    if table["source_digest"].equals(table["digest"]):
        table = table.drop(columns="source_digest")
    if "role" in table and table["role"].isna().any():  # rows without a role would be excluded from every score
        table = table.drop(columns="role")

    columns = {
        name: column.to_numpy() if column.dtype.kind in "biufmM" else np.array(column.fillna("").tolist(), str)
        for name, column in table.items()
    }
    columns["sequence"] = np.array(make_sequence_names({label: columns[label].tolist() for label in LABELS}))
    attributes = {"dataset": " + ".join(datasets)}
    for name, mixed_value in MIXED_ATTRIBUTES.items():
        values = {item.index.attrs[name] for item in inputs}
        attributes[name] = values.pop() if len(values) == 1 else mixed_value
    if any("preparation" in item.index.attrs for item in inputs):
        preparations = dict.fromkeys(item.index.attrs.get("preparation", "unrecorded") for item in inputs)
        attributes["preparation"] = " + ".join(preparations)
    index = xr.Dataset({name: ("sequence", values) for name, values in columns.items()}, attrs=attributes)
    return Walks([Store(directory) for directory in directories], index)


def _fill_splits(table: pd.DataFrame) -> pd.Series:
    """Return each row's split: its own, else its subject's, else its half of its data set's remaining subjects."""
    splits = table.get("split", pd.Series(None, table.index, object))
    subject_splits = dict(zip(table["subject"][splits.notna()], splits.dropna(), strict=True))
    for _, rows in table[splits.isna()].groupby("dataset", sort=False):
        subjects = dict(zip(rows["source_subject"], rows["subject"], strict=True))
        source_names = get_nonempty_labels(list(subjects))
        for index, name in enumerate(source_names):
            subject_splits.setdefault(subjects[name], "train" if index < len(source_names) // 2 else "test")
    return splits.where(splits.notna(), table["subject"].map(subject_splits))
