"""Parses a JSON body however sloppily it was sent, within the limits, and checks its fields."""

import json
import re
from typing import Any, TypeVar
from wsgiref.types import WSGIEnvironment

import orjson
from pydantic import BaseModel, ValidationError

from llm_server.config.schema import Settings
from llm_server.errors import InvalidRequest
from llm_server.generation import Json
from llm_server.resources.byte_budget import Reservation, measure
from llm_server.routes.http.receiving import read_body, reservation_of, yield_if_large
from llm_server.util.deadlines import yield_to_loop

Fields = TypeVar("Fields", bound=BaseModel)

_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_SMALL_TO_MEASURE = 2 << 10
_UNION_TAGS = ("str", "int", "float", "bool", "[key]")
_REASONS = {"missing": "is required", "extra_forbidden": "is unknown"}
_SUBJECT = re.compile(r"^(Value error, |\w+ (?=should))")  # with which pydantic's messages begin


def read_object(
    environ: WSGIEnvironment, settings: Settings, *, optional: bool = False, nulls: bool = False
) -> Json:
    content = read_body(environ, settings)
    if optional and not content.strip():
        return {}
    return parse_held(content, reservation_of(environ), settings, nulls=nulls)


def parse_held(
    content: bytes, reservation: Reservation, settings: Settings, *, nulls: bool = False
) -> Json:
    """Parses a large body in its turn, and then reserves the memory that the result takes. A null
    is how clients say "not set", and is usually dropped."""
    with reservation.parsing():
        body = _parse_object(content, settings)
        if (
            len(content) > _TOO_SMALL_TO_MEASURE
            or content.count(b"[") + content.count(b"{") > settings.max_json_depth
        ):
            reservation.yield_to_loop()
            size, depth = measure(body, reservation.yield_to_loop)
            if depth > settings.max_json_depth:
                raise _too_deep(settings)
            reservation.reserve(max(size, len(content)))
        return body if nulls else {name: value for name, value in body.items() if value is not None}


def _parse_object(content: bytes, settings: Settings) -> Json:
    # Counted before parsing: `[[],[],...` takes twenty times its size in memory.
    limit = settings.max_json_values
    if len(content) > limit and sum(map(content.count, (b"[", b"{", b","))) > limit:
        raise InvalidRequest(f"The request holds too many values: the limit is {limit}.")
    try:
        body = orjson.loads(content)
    except orjson.JSONDecodeError:
        body = _parse_leniently(content, settings)
    if not isinstance(body, dict):
        raise InvalidRequest("The request must be a JSON object.")
    return body


def _parse_leniently(content: bytes, settings: Settings) -> Any:
    """Takes a BOM, UTF-16, raw control characters, and the half of an emoji that JavaScript leaves
    when it cuts a text."""
    try:
        text = json.dumps(json.loads(content, strict=False), ensure_ascii=False, allow_nan=False)
        yield_to_loop()
        text = _SURROGATE.sub("\ufffd", text)
        yield_to_loop()
        return orjson.loads(text)
    except RecursionError:
        raise _too_deep(settings) from None
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at character {error.pos}" if content.strip() else "it is empty"
    except UnicodeDecodeError:
        problem = "it is not UTF-8 or UTF-16 text"
    except ValueError:
        problem = "a number in it is too large, or is NaN or Infinity"
    raise InvalidRequest(f"The request is not valid JSON: {problem}.")


def _too_deep(settings: Settings) -> InvalidRequest:
    limit = settings.max_json_depth
    return InvalidRequest(f"The request is nested too deeply: the limit is {limit} levels.")


def validated(fields: type[Fields], body: Json) -> Fields:
    try:
        checked = fields.model_validate(body)
        yield_if_large()
        return checked
    except ValidationError as error:
        problems = error.errors(include_url=False, include_context=False, include_input=False)
    # Where a field has several forms, the one that got furthest is the one that was meant.
    first_field = problems[0]["loc"][:1]
    of_first_field = [problem for problem in problems if problem["loc"][:1] == first_field]
    problem = max(of_first_field, key=lambda problem: len(problem["loc"]))
    parts = [str(part)[:64] for part in problem["loc"]]
    name = ".".join(part for part in parts if part not in _UNION_TAGS and "[" not in part)
    reason = _REASONS.get(problem["type"]) or _SUBJECT.sub("", problem["msg"])
    raise InvalidRequest(f"The field {name} {reason}.", field=name)
