"""Which published figures may be quoted beside a result."""

from collections.abc import Sequence

import xarray as xr

from workbench.core.provenance import ResultType, get_provenance, get_result_type
from workbench.data.datasets import LAYOUTS
from workbench.data.layouts import QuotedTable


def find_quoted_table(results: Sequence[xr.Dataset]) -> tuple[QuotedTable | None, str]:
    """Return the figures measured on the same test set and protocol as every result, or None and the reason."""
    records = [get_provenance(result) for result in results]
    is_open_set = [get_result_type(result) is ResultType.BENCHMARK for result in results]
    if len({record.protocol for record in records}) > 1 or len(set(is_open_set)) > 1:
        return None, "the results have different protocols"
    protocol = records[0].protocol
    tables = {
        layout.name: layout.published.open_set if is_open_set[0] else layout.published.closed_set
        for layout in LAYOUTS.values()
        if layout.published and layout.protocol_name == protocol
    }
    tables = {name: table for name, table in tables.items() if table}
    if not tables:
        return None, f"none is comparable with the {protocol} protocol"
    test_sets = {record.test_set for record in records}
    if len(test_sets) > 1 or records[0].test_set not in tables:
        return None, f"this is not the whole test set of {' or '.join(tables).upper()}"
    if is_open_set[0] and any(result.attrs.get("gallery_per_subject") != 1 for result in results):
        return None, "the paper's protocol is gallery_per_subject=1"
    return tables[records[0].test_set], ""
