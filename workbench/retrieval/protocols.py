"""The choice of a protocol for a set of embeddings."""

import xarray as xr

from workbench.core.errors import WorkbenchError, format_items
from workbench.core.provenance import list_records
from workbench.core.validation import validate_choice
from workbench.data.datasets import PROTOCOLS
from workbench.data.protocols import GENERAL, Protocol, Search

__all__ = ["PROTOCOLS", "Protocol", "Search", "get_protocol", "resolve_protocol"]


def get_protocol(name: str) -> Protocol:
    validate_choice("protocol", name, PROTOCOLS)
    return PROTOCOLS[name]


def resolve_protocol(labelled: xr.DataArray | xr.Dataset, name: str | None) -> Protocol:
    """Return the protocol called ``name``, or by default that of the embeddings or walks index."""
    if name:
        return get_protocol(name)
    names = sorted({record.protocol or GENERAL.name for record in list_records(labelled)})
    if len(names) > 1:
        raise WorkbenchError(f"The rows have different protocols: {format_items(names)}. Choose one with protocol=.")
    return get_protocol(names[0])
