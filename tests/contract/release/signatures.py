"""Signatures as short text, such as `(prompt, n=..., *, trim=...)`, and whether one still fits."""

import inspect
from inspect import Parameter, Signature

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def as_text(parameters):
    public = [
        Parameter(it.name, it.kind, default=it.empty if it.default is it.empty else ...)
        for it in parameters
        if not it.name.startswith("_") or it.kind in VARIADIC
    ]
    return str(Signature(public)).replace("=Ellipsis", "=...")


def from_text(text):
    return parameters_of(eval(f"lambda {text[1:-1]}: None"))


def parameters_of(function):
    return list(inspect.signature(function).parameters.values())


def breaks(old, new):
    """Yields why a call that fitted the parameters `old` might not fit `new`."""
    positional = [it for it in new if it.kind in POSITIONAL]
    named = {it.name: it for it in new if it.kind in BY_NAME}
    takes_more = {it.kind for it in new if it.kind in VARIADIC}
    always_given = set()
    for at, was in enumerate(old):
        if was.kind in VARIADIC:
            if was.kind not in takes_more:
                yield f"no longer takes {was}"
            continue
        by_place = positional[at] if at < len(positional) and was.kind in POSITIONAL else None
        by_name = named.get(was.name) if was.kind in BY_NAME else None
        if was.kind in BY_NAME and not by_name and Parameter.VAR_KEYWORD not in takes_more:
            yield f"no longer takes {was.name} by name"
        elif was.kind in POSITIONAL and not by_place and Parameter.VAR_POSITIONAL not in takes_more:
            yield f"no longer takes {was.name} by position"
        elif was.kind in BY_NAME and by_place and by_place is not by_name:
            yield f"takes {by_place.name} in the place of {was.name}"
        if was.default is was.empty and (now := by_name or by_place):
            always_given.add(now.name)
    for it in new:
        if it.default is it.empty and it.kind not in VARIADIC and it.name not in always_given:
            yield f"now requires {it.name}"
