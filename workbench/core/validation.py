"""Argument checks that raise a WorkbenchError naming the parameter and its value."""

from collections.abc import Collection
from difflib import get_close_matches
from numbers import Integral, Real

from workbench.core.errors import WorkbenchError, format_items


def validate_choice(parameter_name: str, value: object, choices: Collection[str]) -> None:
    """Require ``value`` to be one of ``choices``, and suggest the closest one if it is not."""
    if isinstance(value, str) and value in choices:
        return
    matches = get_close_matches(str(value), list(choices), n=1)
    hint = f" Did you mean {matches[0]!r}?" if matches else ""
    raise WorkbenchError(f"Unknown {parameter_name} {value!r}.{hint} Choose from: {format_items(choices, 40)}.")


def validate_integer(parameter_name: str, value: object, low: int, high: int | None = None) -> int:
    """Return ``value`` as an int in ``[low, high]``. A bool is not accepted."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        integer = int(value)
        if low <= integer and (high is None or integer <= high):
            return integer
    bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise WorkbenchError(f"{parameter_name}={value!r} is out of range. Use an integer {bounds}.")


def validate_fraction(parameter_name: str, value: object) -> float:
    """Return ``value`` as a float in ``[0, 1)``."""
    if not isinstance(value, Real) or not 0 <= float(value) < 1:
        raise WorkbenchError(f"{parameter_name}={value!r} is out of range. Use a fraction in [0, 1): 0.05 for 5%.")
    return float(value)


def validate_type(parameter_name: str, value: object, expected_type: type, description: str) -> None:
    """Require an instance of ``expected_type``, which the message calls ``description``."""
    if not isinstance(value, expected_type):
        raise WorkbenchError(f"{parameter_name} must be {description}, not {type(value).__name__}.")
