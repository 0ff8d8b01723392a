"""The exception and the warning that the public API raises."""

from collections.abc import Iterable


class WorkbenchError(Exception):
    """An error that the caller can correct. The message names the cause and the next step.

    Examples
    --------
    >>> try:
    ...     wb.load("missing.nc")
    ... except wb.WorkbenchError as error:
    ...     print(error)
    /...missing.nc does not exist. Check the spelling; relative paths start at ...
    """


class WorkbenchWarning(UserWarning):
    """A result was computed as requested, but has a caveat."""


def format_items(items: Iterable[object], limit: int = 8) -> str:
    """Join the first ``limit`` items with commas, and append the count of the remaining ones."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix
