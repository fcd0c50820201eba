"""Parses a JSON body however sloppily it was sent, within the limits, and checks its fields."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn, TypeVar
from wsgiref.types import WSGIEnvironment

import orjson
from pydantic import BaseModel, ValidationError

from llm_server.accounts.ledger import Holding
from llm_server.config.schema import Settings
from llm_server.deadlines import let_others_run
from llm_server.errors import InvalidRequest
from llm_server.generation import Json
from llm_server.routes.http.receiving import breathe, holding_of, read_body
from llm_server.text.sizes import size_of

Fields = TypeVar("Fields", bound=BaseModel)

_HALF_CHARACTER = re.compile(
    rb"\\u[dD](?:[89abAB](?!..\\u[dD][c-fC-F])|[c-fC-F](?<!\\u[dD][89abAB]..\\u[dD].))"
    rb"[0-9a-fA-F]{2}"
)
_PAIR = 12  # bytes, of an escaped one
_MENDED_AT_ONCE = 1 << 19
_TOO_SMALL_TO_MEASURE = 2 << 10
_UNION_TAGS = ("str", "int", "float", "bool", "[key]")
_REASONS = {"missing": "is required", "extra_forbidden": "is unknown"}
_SUBJECT = re.compile(r"^(Value error, |\w+ (?=should))")  # with which pydantic's messages begin


def read_object(
    environ: WSGIEnvironment, settings: Settings, *, optional: bool = False, nulls: bool = False
) -> Json:
    """The request's body, as `parse_object` gives it. One that is `optional` may be empty."""
    content = read_body(environ, settings)
    if optional and not content.strip():
        return {}
    return parse_held(content, holding_of(environ), settings, nulls=nulls)


def parse_held(
    content: bytes, holding: Holding, settings: Settings, *, nulls: bool = False
) -> Json:
    """In its turn. From then on it counts for the memory that it takes, if that is more."""
    with holding.turn():
        body = parse_object(content, settings, nulls=nulls)
        if len(content) > _TOO_SMALL_TO_MEASURE:
            holding.breathe()
            holding.swell_to(max(size_of(body, holding.breathe), len(content)))
        return body


def parse_object(content: bytes, settings: Settings, *, nulls: bool = False) -> Json:
    """The object in `content`. A null is how clients say "not set", and is usually dropped."""
    containers = content.count(b"[") + content.count(b"{")
    # Counted before parsing: `[[],[],...` takes twenty times its size in memory.
    if containers + content.count(b",") > settings.max_json_values:
        limit = settings.max_json_values
        raise InvalidRequest(f"The request holds too many values: the limit is {limit}.")
    try:
        body = _parse(content)
    except orjson.JSONDecodeError:
        body = _parse_leniently(content, settings)
    if not isinstance(body, dict):
        raise InvalidRequest("The request must be a JSON object.")
    if containers > settings.max_json_depth:
        _check_depth(body, settings)
    return body if nulls else {name: value for name, value in body.items() if value is not None}


def _parse(content: bytes) -> Any:
    """JavaScript leaves half an emoji when it cuts a text. That is mended in the bytes, at a fifth
    of the cost; meanwhile a byte that UTF-8 never has stands for each escaped backslash."""
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError as error:
        if "surrogate" not in error.msg or b"\xff" in content:
            raise
    let_others_run()
    mended = b"".join(_mended(content.replace(b"\\\\", b"\xff")))
    return orjson.loads(mended)


def _mended(content: bytes) -> Iterator[bytes]:
    """A piece at a time, each seen with its surroundings. Mending changes no length."""
    for start in range(0, len(content), _MENDED_AT_ONCE):
        before = min(start, _PAIR)
        seen = content[start - before : start + _MENDED_AT_ONCE + _PAIR]
        piece = _HALF_CHARACTER.sub(rb"\\ufffd", seen)[before : before + _MENDED_AT_ONCE]
        yield piece.replace(b"\xff", b"\\\\")
        let_others_run()


def _parse_leniently(content: bytes, settings: Settings) -> Any:
    """Takes a BOM, UTF-16 and raw control characters."""
    try:
        body = json.loads(content, parse_constant=_refuse_constant, strict=False)
        let_others_run()
        _check_depth(body, settings)
        return _as_orjson_would(body)
    except RecursionError:
        raise _too_deep(settings) from None
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at character {error.pos}" if content.strip() else "it is empty"
    except UnicodeDecodeError:
        problem = "it is not UTF-8 or UTF-16 text"
    except ValueError:
        problem = "a number in it is too large"
    raise InvalidRequest(f"The request is not valid JSON: {problem}.")


def _as_orjson_would(value: Any) -> Any:
    """With whole characters only, and no number that could not be written again."""
    if isinstance(value, str):
        if value.isascii():
            return value
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {_as_orjson_would(name): _as_orjson_would(it) for name, it in value.items()}
    if isinstance(value, list):
        return list(map(_as_orjson_would, value))
    is_odd = isinstance(value, int | float) and not -(2**63) <= value < 2**64
    return orjson.loads(json.dumps(value, allow_nan=False)) if is_odd else value


def _refuse_constant(name: str) -> NoReturn:
    raise InvalidRequest(f"The request is not valid JSON: {name} is not a number that JSON has.")


def _check_depth(body: object, settings: Settings) -> None:
    level = [body] if isinstance(body, dict | list) else []
    for _ in range(settings.max_json_depth):
        values = (v for item in level for v in (item.values() if isinstance(item, dict) else item))
        level = [value for value in values if isinstance(value, dict | list)]
    if level:
        raise _too_deep(settings)


def _too_deep(settings: Settings) -> InvalidRequest:
    limit = settings.max_json_depth
    return InvalidRequest(f"The request is nested too deeply: the limit is {limit} levels.")


def validated(fields: type[Fields], body: Json) -> Fields:
    try:
        checked = fields.model_validate(body)
        breathe()
        return checked
    except ValidationError as error:
        problems = error.errors(include_url=False, include_context=False, include_input=False)
    # Where a field has several forms, the one that got furthest is the one that was meant.
    of_first_field = [
        problem for problem in problems if problem["loc"][:1] == problems[0]["loc"][:1]
    ]
    problem = max(of_first_field, key=lambda problem: len(problem["loc"]))
    parts = [str(part)[:64] for part in problem["loc"]]
    name = ".".join(part for part in parts if part not in _UNION_TAGS and "[" not in part)
    reason = _REASONS.get(problem["type"]) or _SUBJECT.sub("", problem["msg"])
    raise InvalidRequest(f"The field {name} {reason}.", field=name)
