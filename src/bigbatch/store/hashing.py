"""A hash of arbitrary Python values that is stable across processes.

Objects count by their complete state, as pickle sees it. The user's functions and classes count by their bytecode and
the values that it reads, so comments and line numbers do not; libraries count by name, version and defining file.
The tokens of torch's and bigbatch's own modules are part of format 1.
"""

import copyreg
import functools
import hashlib
import io
import logging
import random
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from bigbatch.store.references import FRAMEWORK_PACKAGES, get_closure_variables, is_user_module, iter_referenced_values
from bigbatch.store.tensors import get_raw_bytes

_SCALAR_TYPES = (str, bytes, int, float, bool, type(None), np.generic, torch.dtype)
_STATELESS_TYPES = (logging.Logger, RemovableHandle, type(threading.Lock()), type(threading.RLock()))
_RNG_TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_MAX_PARTIAL_BYTES = 1 << 26
# nn.Module's own registries, and values that torch's layers compute from their public attributes.
_IGNORED_ATTRIBUTES = {*vars(nn.Module()), "_reversed_padding_repeated_twice", "_qkv_same_embed_dim"}
_HOOK_ATTRIBUTES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class Hasher:
    """With `is_partial`, random generators and arrays over 64 MiB count only by their type."""

    def __init__(self, *, is_partial: bool = False) -> None:
        self.errors: list[str] = []
        """One entry for each object whose state cannot be read, and is therefore missing from the digest."""
        self._is_partial = is_partial
        self._sha256 = hashlib.sha256()
        self._visited: dict[int, tuple[int, object]] = {}  # holds a reference, so that the id is not reused
        # Format 1 has no tokens for these, so they count only if there is code from outside the framework.
        self._details: list[object] = []
        self._has_external_code = False

    def get_digest(self) -> str:
        sha256 = self._sha256.copy()
        sha256.update(repr(self._details).encode() if self._has_external_code else b"")
        return sha256.hexdigest()

    def add_value(self, value: Any) -> None:
        try:
            self._add_tokens(value)
        except Exception as error:  # __reduce__ and __getattr__ may raise anything
            self.errors.append(f"a {type(value).__name__} ({error})")

    def _add_tokens(self, value: Any) -> None:
        if isinstance(value, _SCALAR_TYPES):
            self._write_text(repr(value))
        elif isinstance(value, _STATELESS_TYPES) or _is_output_stream(value):
            self._write_text("stateless")
        elif self._is_partial and (isinstance(value, _RNG_TYPES) or _is_large_array(value)):
            self._write_text(type(value).__name__)
        elif isinstance(value, Tensor):
            self._write_text(f"{value.dtype}{tuple(value.shape)}")
            self._sha256.update(get_raw_bytes(value.to_dense()))
            if isinstance(value, nn.Parameter):
                self._details.append(self._visit_value(value))  # tied weights
            for hook in (value._backward_hooks or {}).values():
                self.add_value(hook)
            if vars(value):
                self.add_value(vars(value))
        elif isinstance(value, np.ndarray) and value.dtype != object:
            self._write_text(f"{value.dtype}{value.shape}")
            self._write_text(value.tobytes().hex())
        elif isinstance(value, frozenset | set):
            self._write_text(repr(sorted(map(self._hash_member, value))))
        elif id(value) in self._visited:
            self._write_text("again")
            self._details.append(self._visit_value(value))
        else:
            self._visit_value(value)
            self._write_text(f"<{type(value).__name__}")
            for child in self._get_children(value):
                self.add_value(child)
            self._write_text(">")

    def _write_text(self, text: str) -> None:
        self._sha256.update(text.encode() + b"\0")

    def _visit_value(self, value: object) -> int:
        return self._visited.setdefault(id(value), (len(self._visited), value))[0]

    def _hash_member(self, member: object) -> str:
        """Hash a member of a set independently of the others, because their order varies between processes."""
        hasher = Hasher(is_partial=self._is_partial)
        hasher.errors = self.errors
        if not isinstance(member, _SCALAR_TYPES):
            hasher._visited = dict(self._visited)  # it may refer to the set's owner
        hasher.add_value((member,))
        return hasher.get_digest()

    def _get_children(self, value: Any) -> Sequence[Any]:
        match value:
            case Mapping():
                items = [child for key, item in value.items() for child in (key, item)]
                factories = [value.default_factory] if isinstance(value, defaultdict) else []
                return [*items, *factories, *_get_subclass_state(value)]
            case list() | tuple():
                return [*value, *_get_subclass_state(value)]
            case CodeType():
                return [value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable]
            case functools.partial():
                return [value.func, value.args, value.keywords]
            case MethodType():
                return [value.__func__, value.__self__]
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return [value.fget, value.fset]
            case weakref.ref():
                return [value()]
            case FunctionType():
                return self._get_function_children(value)
            case BuiltinFunctionType() if value.__module__ or value.__self__ is None:
                self._record_origin(value.__module__ or "builtins")
                return [value.__qualname__]
            case type():
                return self._get_class_children(value)
            case ModuleType():
                variables = vars(value) if self._record_origin(value.__name__) else {}
                return [value.__name__, {name: item for name, item in variables.items() if not name.startswith("__")}]
            case nn.Module():
                return self._get_module_children(value)
        return _get_object_state(value)

    def _get_function_children(self, function: FunctionType) -> list[Any]:
        if self._record_origin(_get_module_name(function)):
            defaults = function.__defaults__, function.__kwdefaults__
            return [function.__code__, defaults, vars(function), *iter_referenced_values(function)]
        closure = get_closure_variables(function).values()
        return [function.__qualname__, getattr(function, "__wrapped__", None), *closure]

    def _get_class_children(self, cls: type) -> list[Any]:
        if self._record_origin(cls.__module__):
            return [
                cls.__name__,
                cls.__bases__,
                {key: item for key, item in vars(cls).items() if _is_member(key, item)},
            ]
        # torch.nn.utils.parametrize subclasses the user's class, and the user may replace a library's method.
        user_bases = [base for base in cls.__mro__ if is_user_module(base.__module__)]
        methods = (item for base in cls.__mro__ for item in vars(base).values() if isinstance(item, FunctionType))
        patches = [method for method in methods if is_user_module(_get_module_name(method))]
        return [cls.__name__, *user_bases, *patches]

    def _get_module_children(self, module: nn.Module) -> list[Any]:
        self._details.append(module.training)
        attributes = {name: item for name, item in vars(module).items() if name not in _IGNORED_ATTRIBUTES}
        parameters = [(name, item, item.requires_grad) for name, item in module.named_parameters(recurse=False)]
        hooks = [hook for name in _HOOK_ATTRIBUTES for hook in getattr(module, name).values()]
        state = object.__getstate__(module)
        slots = state[1:] if isinstance(state, tuple) else ()
        return [type(module), attributes, parameters, module._buffers, module._modules, hooks, *slots]

    def _record_origin(self, module_name: str) -> bool:
        """Record the module that defines a function or class, and return whether it is the user's."""
        package, is_user_code = module_name.partition(".")[0], is_user_module(module_name)
        self._has_external_code |= package not in FRAMEWORK_PACKAGES
        file = getattr(sys.modules.get(module_name), "__file__", None)
        if not is_user_code:
            self._details.append(module_name)
        is_source_file = is_user_code and not str(file).endswith(tuple(EXTENSION_SUFFIXES))  # counts by bytecode
        if file and not is_source_file and package not in (*FRAMEWORK_PACKAGES, *sys.stdlib_module_names):
            self._details.append(str(getattr(sys.modules.get(package), "__version__", "")))
            with suppress(OSError):
                self._details.append(_hash_file(file, Path(file).stat().st_mtime_ns))
        return is_user_code


def _get_subclass_state(container: object) -> list[Any]:
    is_plain = type(container).__module__ in ("builtins", "collections", "torch")
    return [] if is_plain else [type(container), object.__getstate__(container)]


def _get_object_state(value: Any) -> list[Any]:
    """Return what pickle would store, and any attributes that `__getstate__` or `__reduce__` may omit."""
    if isinstance(value, np.ndarray):
        return [value.tolist()]
    reducer = copyreg.dispatch_table.get(type(value))
    reduction: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduction, str):  # a global, such as an lru_cache wrapper
        return [reduction, getattr(value, "__wrapped__", None), getattr(value, "__dict__", None)]
    constructor, arguments, state, list_items, dict_items = (*reduction, None, None, None)[:5]
    attributes = getattr(value, "__dict__", None) if is_user_module(type(value).__module__) else None
    return [type(value), constructor, arguments, state, list(list_items or ()), list(dict_items or ()), attributes]


def _is_member(name: str, value: object) -> bool:
    """Dunder attributes other than methods hold annotations, line numbers and caches."""
    if name.startswith("__") and name.endswith("__"):
        return not name.startswith("__annotate") and isinstance(value, FunctionType | staticmethod | classmethod)
    return name != "_abc_impl"


def _get_module_name(function: FunctionType) -> str:
    """Not `__module__`, which functools.wraps copies from the wrapped function. Generated code may have no name."""
    return str(function.__globals__.get("__name__", "__main__"))


def _is_output_stream(value: object) -> bool:
    is_write_only = isinstance(value, io.IOBase) and (value.closed or not value.readable())
    return is_write_only or value is sys.stdout or value is sys.stderr


def _is_large_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.nbytes > _MAX_PARTIAL_BYTES


@functools.cache
def _hash_file(path: str, modification_time: int) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
