"""The values that a function reads from outside its arguments, found in its bytecode."""

import builtins
import dis
import importlib.util
import os
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from types import CodeType, FunctionType, ModuleType
from typing import Any

FRAMEWORK_PACKAGES = ("bigbatch", "torch", "builtins")
_LIBRARY_PATHS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_DYNAMIC_LOOKUPS = (globals, eval, exec, __import__, importlib.import_module, sys.modules)
_WRITE_METHODS = ("append", "extend", "add", "update")


class DynamicLookup:
    """Stands for a lookup, such as `globals()[name]`, whose result the bytecode does not determine."""

    def __reduce__(self) -> str:
        raise TypeError("the code calls globals, eval, exec or import_module")


def is_user_module(name: str) -> bool:
    """Whether the module `name` is outside the standard library and the installed packages."""
    package = name.partition(".")[0]
    if package in ("__main__", *FRAMEWORK_PACKAGES, *sys.builtin_module_names):
        return package == "__main__"
    if module := sys.modules.get(name) or sys.modules.get(package):
        path = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
        if not path and name != package:  # a submodule of an extension
            return is_user_module(package)
    else:
        path = getattr(importlib.util.find_spec(package), "origin", None) or ""
    return not (path == "frozen" or path.startswith(_LIBRARY_PATHS) or "-packages" + os.sep in path)


def get_closure_variables(function: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            variables[name] = cell.cell_contents
    return variables


def iter_referenced_values(function: FunctionType) -> Iterator[Any]:
    """Yield the globals, closure variables, module attributes, imports and environment variables that it reads."""
    closure, global_variables = get_closure_variables(function), vars(builtins) | function.__globals__
    code_objects = [function.__code__]
    for code in code_objects:
        code_objects.extend(constant for constant in code.co_consts if isinstance(constant, CodeType))
        instructions = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
        for index, instruction in enumerate(instructions):
            name, following = instruction.argval, instructions[index + 1 : index + 9]
            if instruction.opname == "IMPORT_NAME":
                level, from_list = (item.argval for item in instructions[index - 2 : index])
                yield _import_user_module(name, function.__globals__, from_list, level)
            if not (
                instruction.opname.startswith("LOAD_") and instruction.opname.endswith(("GLOBAL", "NAME", "DEREF"))
            ):
                continue
            variables = closure if instruction.opname.endswith("DEREF") else global_variables
            if name not in variables or _is_write_only(name, variables[name], following):
                continue
            value = _resolve_attributes(variables[name], following)
            if value is os.environ or value is os.getenv:
                key = next((item.argval for item in following[:4] if item.opname == "LOAD_CONST"), None)
                value = os.environ.get(key) if isinstance(key, str) else dict(os.environ)
            elif any(value is lookup for lookup in _DYNAMIC_LOOKUPS):
                # What a constructor looks up is in the instance's state.
                value = None if function.__name__ == "__init__" else DynamicLookup()
            yield value


def _resolve_attributes(value: Any, following: Sequence[dis.Instruction]) -> Any:
    """Resolve `package.module.name`, so that the rest of the module does not count."""
    for instruction in takewhile(lambda item: item.opname == "LOAD_ATTR", following):
        if not isinstance(value, ModuleType):
            break
        value = getattr(value, instruction.argval, None)
    return value


def _is_write_only(name: str, value: Any, following: Sequence[dis.Instruction]) -> bool:
    """Whether this use is `log.append(...)` or `count += 1`, which matters only if another use reads it."""
    if type(value) in (list, set, dict, deque):
        return following[0].opname == "LOAD_ATTR" and following[0].argval in _WRITE_METHODS
    match following:
        case [_, operation, store, *_] if operation.argrepr == "+=" and type(value) in (int, float):
            return store.opname in ("STORE_GLOBAL", "STORE_DEREF") and store.argval == name
    return False


def _import_user_module(name: str, global_variables: dict[str, Any], from_list: Any, level: int) -> Any:
    """A library is not imported, because the statement may never run and the import may be slow."""
    if not level and not is_user_module(name):
        return name
    try:
        return __import__(name, global_variables, None, from_list, level)
    except ImportError:
        return None
