"""The Python names of a release. Files say what it defines; only importing says what is left."""

import ast
import importlib
import inspect
import logging
import pkgutil
import typing
from pathlib import Path

from pydantic import BaseModel

from .signatures import as_text, breaks, from_text, parameters_of

VALUE = "value"
STATIC = "static "  # marks a method that is called on the class

_NOT_IMPORTABLE = ".migrations.env"  # Alembic runs it
_NOT_INTERFACE = (logging.Logger, typing.TypeVar, typing.ParamSpec)
_NOT_MEMBERS = ("__init__", "__post_init__", "__slots__", "model_config")


def describe(package):
    """{module: {name: "value", a function's signature, or a class's description}}"""
    found = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
    return {
        name: _describe_module(importlib.import_module(name), package)
        for name in sorted([package, *(it.name for it in found)])
        if all(part.isidentifier() and not part.startswith("_") for part in name.split("."))
        and not name.endswith(_NOT_IMPORTABLE)
    }


def _describe_module(module, package):
    described = {}
    for name, node in _definitions(ast.parse(Path(module.__file__).read_bytes())):
        if name.startswith("_") or isinstance(value := getattr(module, name), _NOT_INTERFACE):
            continue
        if isinstance(node, ast.ClassDef):
            described[name] = _describe_class(value, node, package)
        elif isinstance(node, ast.FunctionDef) and inspect.isroutine(value):
            described[name] = as_text(parameters_of(value))
        else:
            described[name] = VALUE
    return described


def _definitions(parent):
    for node in parent.body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            yield node.name, node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                names = target.elts if isinstance(target, ast.Tuple) else [target]
                yield from ((it.id, node) for it in names if isinstance(it, ast.Name))


def _describe_class(cls, node, package):
    attributes, methods = [], {}
    for name, _ in _definitions(node):
        if name in _NOT_MEMBERS or (name.startswith("_") and not name.endswith("__")):
            continue
        if _is_method(cls, name):
            methods[name] = STATIC * _is_static(cls, name) + as_text(_method_parameters(cls, name))
        else:
            attributes.append(name)
    bases = [
        f"{base.__module__}:{base.__name__}"
        for base in cls.__bases__
        if _is_ours(base, package) or issubclass(base, BaseException)
    ]
    described = {
        "bases": bases,
        "call": _describe_call(cls, package),
        "abstract": sorted(getattr(cls, "__abstractmethods__", ())),
        "attributes": list(dict.fromkeys(attributes)),
        "methods": methods,
    }
    return {key: value for key, value in described.items() if value}


def _describe_call(cls, package):
    if issubclass(cls, BaseModel):  # its optional fields are among the attributes
        return as_text(it for it in parameters_of(cls) if it.default is it.empty)
    maker = next(it for it in cls.__mro__ if vars(it).keys() & {"__init__", "__new__"})
    return as_text(parameters_of(cls)) if maker is object or _is_ours(maker, package) else None


def _is_ours(cls, package):
    return cls.__module__.partition(".")[0] == package


def _is_method(cls, name):
    # isroutine alone would take a cached_property for one.
    return callable(member := getattr(cls, name, None)) and inspect.isroutine(member)


def _is_static(cls, name):
    is_bound = inspect.ismethod(getattr(cls, name))
    return is_bound or isinstance(inspect.getattr_static(cls, name, None), staticmethod)


def _method_parameters(cls, name):
    parameters = parameters_of(getattr(cls, name))
    has_self = not _is_static(cls, name) and parameters[0].kind != parameters[0].VAR_POSITIONAL
    return parameters[1:] if has_self else parameters


def misses(pinned):
    """Yields a line for each thing that a program written for the release would trip over."""
    for module_name, names in pinned.items():
        try:
            module = importlib.import_module(module_name)
        except ImportError as error:
            yield f"{module_name} does not import: {error}"
            continue
        for name, was in names.items():
            problems = _name_misses(module, name, was, pinned)
            yield from (f"{module_name}.{name}{problem}" for problem in problems)


def _name_misses(module, name, was, pinned):
    try:
        value = getattr(module, name)
    except (AttributeError, ImportError):
        yield " is gone"
        return
    if isinstance(was, dict):
        yield from _class_misses(value, was, pinned) if inspect.isclass(value) else [" is no class"]
    elif was != VALUE:
        yield from (
            _call_misses(was, parameters_of(value)) if callable(value) else [" is no function"]
        )


def _call_misses(text, parameters):
    return [f" {reason}" for reason in breaks(from_text(text), parameters)]


def _class_misses(cls, was, pinned):
    if "call" in was:
        yield from _call_misses(was["call"], parameters_of(cls))
    for name in sorted(set(getattr(cls, "__abstractmethods__", ())) - set(was.get("abstract", ()))):
        yield f".{name} is now abstract"
    for base in was.get("bases", ()):
        yield from _base_misses(cls, base)
    for name, text in _members(was, pinned).items():
        yield from (f".{name}{problem}" for problem in _member_misses(cls, name, text))


def _base_misses(cls, base):
    """An error must still be caught as it was. Other classes need only keep what they inherited."""
    try:
        parent = pkgutil.resolve_name(base)
    except (AttributeError, ImportError):
        return  # reported under its own name
    if (
        inspect.isclass(parent)
        and issubclass(parent, BaseException)
        and not issubclass(cls, parent)
    ):
        yield f" is no longer caught as {parent.__name__}"


def _members(was, pinned):
    members = {}
    for base in reversed(was.get("bases", ())):
        module, _, name = base.partition(":")
        members |= _members(pinned.get(module, {}).get(name, {}), pinned)
    return members | dict.fromkeys(was.get("attributes", ()), VALUE) | was.get("methods", {})


def _member_misses(cls, name, text):
    if text == VALUE:
        # A field with no default, or a ClassVar left to subclasses, is only an annotation.
        is_declared = any(name in inspect.get_annotations(it) for it in cls.__mro__)
        if not is_declared and not hasattr(cls, name):
            yield " is gone"
        elif _is_method(cls, name):
            yield " is now a method"
    elif not any(name in vars(it) for it in cls.__mro__) or not callable(getattr(cls, name)):
        yield " is no longer a method"
    elif text.startswith(STATIC) and not _is_static(cls, name):
        yield " now needs an instance"
    else:
        yield from _call_misses(text.removeprefix(STATIC), _method_parameters(cls, name))
