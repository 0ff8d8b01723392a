"""Serialize the caller's own functions and classes, for cache keys and subprocesses. Saved files never use this."""

import io
from types import FunctionType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        try:
            return super().reducer_override(value)
        except NameError:
            if not isinstance(value, FunctionType):
                raise
            # cloudpickle evaluates deferred annotations, which may name a type that was never imported.
            copy = FunctionType(
                value.__code__, value.__globals__, value.__name__, value.__defaults__, value.__closure__
            )
            for attribute in ("__kwdefaults__", "__qualname__", "__module__", "__dict__"):
                setattr(copy, attribute, getattr(value, attribute))
            return super().reducer_override(copy)


def dump_by_value(value: object) -> bytes:
    """Return ``cloudpickle.dumps(value)``, omitting function annotations that cannot be resolved."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()
