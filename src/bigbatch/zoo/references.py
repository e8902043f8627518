"""Import user code from a `module:function` reference."""

import importlib
import pkgutil
import sys
from pathlib import Path
from typing import Any

from bigbatch.core.errors import BigbatchError, make_unknown_name_error

_searched_directories: set[str] = set()


def resolve_reference(reference: str, *, base_directory: Path | None = None) -> Any:
    """Import `reference`, searching `base_directory`, the working directory, then `sys.path`."""
    module_name, _, attribute = reference.partition(":")
    if not all(part.isidentifier() for name in (module_name, attribute) for part in name.split(".")):
        raise BigbatchError(f'{reference!r} is not of the form "module:function", as in "my_project.models:build".')
    if module_name.endswith(".py"):
        raise BigbatchError(f'{reference!r} names a file. Remove the suffix: "{module_name[:-3]}:{attribute}".')
    directories = [str(directory.resolve()) for directory in (base_directory, Path.cwd()) if directory is not None]
    # The directories stay on sys.path: the module may import its siblings later, or in a worker process.
    sys.path[:] = dict.fromkeys([*directories, *sys.path])
    _unload_shadowing_modules(directories[0])
    _searched_directories.update(directories)
    importlib.invalidate_caches()
    try:
        target = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the module was found, and one of its own imports failed
        hint = f"Put it in {' or '.join(dict.fromkeys(directories))}, or install it."
        raise BigbatchError(f"{reference!r}: no module named {module_name!r}. {hint}") from None
    for name in attribute.split("."):
        if not hasattr(target, name):
            callables = (key for key, value in vars(target).items() if callable(value) and not key.startswith("_"))
            raise BigbatchError(f"{reference!r}: {make_unknown_name_error('function', name, callables)}")
        target = getattr(target, name)
    return target


def _unload_shadowing_modules(directory: str) -> None:
    """Remove other projects' modules from `sys.modules` where they would shadow those in `directory`."""
    local_names = {module.name for module in pkgutil.iter_modules([directory])}
    for name in [name for name in sys.modules if name.partition(".")[0] in local_names]:
        file, package = Path(getattr(sys.modules[name], "__file__", None) or ""), name.partition(".")[0]
        package_paths = (Path(other, package) for other in _searched_directories - {directory})
        if any(file == path.with_suffix(".py") or path in file.parents for path in package_paths):
            del sys.modules[name]
