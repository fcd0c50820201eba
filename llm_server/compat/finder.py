"""Applies the table to each module as it is imported, so that nothing is imported early."""

import abc
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pkgutil import resolve_name
from types import FunctionType, ModuleType
from typing import Any

from llm_server.compat.table import MOVED_MODULES, MOVED_NAMES, OLD_MEMBERS

_PACKAGE = "llm_server."


class Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(_PACKAGE):
            return None
        short = name.removeprefix(_PACKAGE)
        if short in MOVED_MODULES:
            return ModuleSpec(name, _Alias(_PACKAGE + MOVED_MODULES[short]))
        if short not in MOVED_NAMES and short not in OLD_MEMBERS:
            return None
        if (spec := PathFinder.find_spec(name, path, target)) and spec.loader:
            spec.loader = _Completing(spec.loader, short)
        return spec


class _Alias(Loader):
    """The old name gives the very same module, so that what is set through one shows in both."""

    def __init__(self, new_name: str) -> None:
        self._new_name = new_name

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self._new_name)


class _Completing(Loader):
    """Loads a module as usual, then gives it back what it has lost."""

    def __init__(self, loader: Loader, name: str) -> None:
        self._loader = loader
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._loader, attribute)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        if self._name in MOVED_NAMES:
            _forward(module, MOVED_NAMES[self._name])
        for name, adapter in OLD_MEMBERS.get(self._name, {}).items():
            _graft(getattr(module, name), resolve_name(f"{__package__}.{adapter}"))


def _forward(module: ModuleType, homes: dict[str, str]) -> None:
    def find(name: str) -> object:
        if name == "__all__":
            return [*(it for it in vars(module) if not it.startswith("_")), *homes]
        if name not in homes:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        home = homes[name]
        return resolve_name(_PACKAGE + (home if ":" in home else f"{home}:{name}"))

    vars(module)["__getattr__"] = find


def _graft(target: type, adapter: type) -> None:
    """Copy the adapter's members. One that it replaces stays as `_new_<name>`, for it to call."""
    for name, member in vars(adapter).items():
        if isinstance(member, FunctionType | property | classmethod):
            if name in vars(target) and name not in getattr(target, "__abstractmethods__", ()):
                setattr(target, f"_new_{name.strip('_')}", vars(target)[name])
            setattr(target, name, member)
    abc.update_abstractmethods(target)
