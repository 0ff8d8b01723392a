"""A digest of the user's own code, so that an edited network or loss is not mistaken for the earlier one.

It hashes bytecode, so comments and formatting do not count, and follows the globals and closure variables that the
code reads. Installed libraries count by name only.
"""

import dis
import hashlib
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np
from torch import Tensor, nn

PYTHON_TAG = f"{sys.implementation.cache_tag}:"  # bytecode differs between Python versions
LIBRARY_DIRECTORIES = (str(Path(__file__).parents[1]), sysconfig.get_path("stdlib"))
MUTATING_METHODS = {"append", "extend", "add", "update", "pop", "setdefault", "insert", "clear"}
MODULE_STATE = {*vars(nn.Module()), "window", "k", "grad_checkpointing", "_compiled_call_impl"} - {
    "_forward_hooks",
    "_forward_pre_hooks",
}


def _is_user_file(filename: str) -> bool:
    return not filename.startswith((*LIBRARY_DIRECTORIES, "<frozen")) and "-packages" not in filename


def _is_user_function(value: object) -> bool:
    value = getattr(value, "fget", None) or getattr(value, "__func__", value)
    value = getattr(value, "__wrapped__", value)
    return isinstance(value, FunctionType) and _is_user_file(value.__code__.co_filename)


def _iter_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code(constant)


@cache
def _find_mutated_names(code: CodeType) -> frozenset[str]:
    """Return the globals, closure variables and attributes that the code writes to: they are state, not settings."""
    names = set()
    for inner in _iter_code(code):
        recent = ["", ""]
        for instruction in dis.get_instructions(inner):
            operation, name = instruction.opname, instruction.argval
            if operation in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
                names.add(name)
            elif operation == "STORE_SUBSCR" or (operation == "LOAD_ATTR" and name in MUTATING_METHODS):
                names.add(recent[-1])
            elif operation in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR"):
                recent.append(name)
    return frozenset(names)


class _Describer:
    """Flattens code, and the values that it reads, into a list of strings."""

    def __init__(self) -> None:
        self.tokens: list[str] = []
        self.has_user_code = False
        self._visited: dict[int, object] = {}  # holds the objects, so that no id is reused

    def add(self, value: object) -> None:
        if value is None or isinstance(value, Number | str | bytes | range | slice):
            self.tokens.append(repr(value))
        elif isinstance(value, Tensor | np.ndarray):
            if not getattr(value, "requires_grad", False):
                self.tokens.append(repr(value.tolist()))
        elif isinstance(value, tuple):
            self._add_all(*value)
        elif isinstance(value, set | frozenset):
            self.tokens += sorted(item for item in value if isinstance(item, str))
        elif id(value) not in self._visited:
            self._visited[id(value)] = value
            self._add_object(value)

    def _add_all(self, *values: object) -> None:
        for value in values:
            self.add(value)

    def _add_object(self, value: object) -> None:
        match value:
            case list():
                self._add_all(*value)
            case Mapping():
                self._add_all(*(item if isinstance(item[0], str) else item[1] for item in value.items()))
            case partial():
                self._add_all(value.func, value.args, value.keywords)
            case MethodType() | staticmethod() | classmethod():
                self._add_all(value.__func__, getattr(value, "__self__", None))
            case property():
                self.add(value.fget)
            case FunctionType():
                self._add_function(getattr(value, "__wrapped__", value))
            case type():
                self._add_class(value)
            case ModuleType():
                self.tokens.append(value.__name__)
            case _:
                self._add_instance(value)

    def _add_function(self, function: FunctionType) -> None:
        if not _is_user_function(function):
            self.tokens.append(function.__name__)
            return
        self.has_user_code = True
        code, variables = function.__code__, {}
        names = [name for inner in _iter_code(code) for name in inner.co_names]
        for inner in _iter_code(code):
            constants = [
                item for item in inner.co_consts if not isinstance(item, CodeType) and item != function.__doc__
            ]
            self._add_all(inner.co_code, inner.co_names, *constants)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                variables[name] = cell.cell_contents
        variables |= {name: function.__globals__[name] for name in names if name in function.__globals__}
        for name, value in variables.items():
            if isinstance(value, ModuleType) and _is_user_file(getattr(value, "__file__", None) or "<frozen"):
                self._add_all(*(vars(value)[name] for name in names if name in vars(value)))
            elif name not in _find_mutated_names(code):
                self.add(value)
        self._add_all(function.__defaults__, function.__kwdefaults__)

    def _get_user_methods(self, cls: type) -> dict[str, object]:
        bases = [base for base in reversed(cls.__mro__) if base not in (object, nn.Module)]
        return {
            f"{base.__name__}.{name}": member
            for base in bases
            for name, member in sorted(vars(base).items())
            if not name.startswith("__annotate") and _is_user_function(member)
        }

    def _add_class(self, cls: type) -> None:
        if methods := self._get_user_methods(cls):
            constants = [(name, value) for name, value in sorted(vars(cls).items()) if not name.startswith("_")]
            self._add_all(*methods.items(), *constants)

    def _add_instance(self, instance: object) -> None:
        self.add(type(instance))
        attributes = {
            name: value for name, value in getattr(instance, "__dict__", {}).items() if name not in MODULE_STATE
        }
        methods = self._get_user_methods(type(instance))
        if not methods and isinstance(instance, nn.Module):
            # A library module counts only for the user's functions that were attached to it.
            hooks = [*instance._forward_pre_hooks.values(), *instance._forward_hooks.values()]
            self._add_all(*filter(_is_user_function, [*attributes.values(), *hooks]))
        else:
            codes = [getattr(method, "__code__", None) for name, method in methods.items() if "__init__" not in name]
            mutated = set().union(*(_find_mutated_names(code) for code in codes if code))
            is_settings = (
                bool(methods)
                or type(instance).__name__.endswith("Namespace")
                or hasattr(instance, "__dataclass_fields__")
            )
            if is_settings:
                self._add_all(*(item for item in sorted(attributes.items()) if item[0] not in mutated))
        if isinstance(instance, nn.Module):
            self._add_all(*instance.children())


def compute_code_digest(*values: object) -> str:
    """Return a digest of the user code in these modules or functions, or "" where all of it is a library's."""
    describer = _Describer()
    describer.add(values)
    if not describer.has_user_code:
        return ""
    return PYTHON_TAG + hashlib.sha256("\0".join(describer.tokens).encode()).hexdigest()[:16]


def is_comparable_digest(stored_digest: str | None) -> bool:
    """Return False for a digest that a file lacks, or that another Python version computed."""
    return stored_digest is not None and (not stored_digest or stored_digest.startswith(PYTHON_TAG))
