"""Reads a JSON body however sloppily it was sent, within the limits, and checks its fields."""

import json
import re
from typing import Any, NoReturn, TypeVar
from wsgiref.types import WSGIEnvironment

import gevent
import orjson
from gunicorn.http.errors import ParseException
from pydantic import BaseModel, ValidationError

from llm_server.config.schema import Settings
from llm_server.errors import InvalidRequest, RequestTimeout, TooLarge, UnsupportedEncoding
from llm_server.generation import Json

Fields = TypeVar("Fields", bound=BaseModel)

_COMPRESSIONS = ("gzip", "x-gzip", "deflate", "br", "zstd", "compress")  # some clients say "utf-8"
_UNION_TAGS = ("str", "int", "float", "bool", "[key]")
_REASONS = {"missing": "is required", "extra_forbidden": "is unknown"}
_SUBJECT = re.compile(r"^(Value error, |\w+ (?=should))")  # with which pydantic's messages begin


def read_object(
    environ: WSGIEnvironment, settings: Settings, *, optional: bool = False, nulls: bool = False
) -> Json:
    """The request's body, as `parse_object` gives it. One that is `optional` may be empty."""
    content = read_body(environ, settings)
    return {} if optional and not content.strip() else parse_object(content, settings, nulls=nulls)


def read_body(environ: WSGIEnvironment, settings: Settings) -> bytes:
    """Content-Type is not looked at: `curl -d` and several clients get it wrong."""
    limit = settings.max_request_bytes
    if int(environ.get("CONTENT_LENGTH") or 0) > limit:
        raise too_large(limit)
    encoding = environ.get("HTTP_CONTENT_ENCODING", "").strip().lower()
    if encoding and any(name.strip() in _COMPRESSIONS for name in encoding.split(",")):
        message = (
            f"The request is compressed with {encoding[:32]}. Send it with no Content-Encoding."
        )
        raise UnsupportedEncoding(message)
    try:
        with gevent.Timeout(settings.request_timeout, TimeoutError):
            content: bytes = environ["wsgi.input"].read(limit + 1)
    except TimeoutError:
        seconds = settings.request_timeout
        raise RequestTimeout(f"The request did not arrive within {seconds:g} s.") from None
    except (OSError, ParseException):
        raise InvalidRequest("The request's body is cut off or badly chunked.") from None
    if len(content) > limit:
        raise too_large(limit)
    return content


def too_large(limit: int) -> TooLarge:
    return TooLarge(f"The request is too large: the limit is {int(limit)} bytes.")


def parse_object(content: bytes, settings: Settings, *, nulls: bool = False) -> Json:
    """The object in `content`. A null is how clients say "not set", and is usually dropped."""
    containers = content.count(b"[") + content.count(b"{")
    # Counted before parsing: `[[],[],...` takes twenty times its size in memory.
    if containers + content.count(b",") > settings.max_json_values:
        limit = settings.max_json_values
        raise InvalidRequest(f"The request holds too many values: the limit is {limit}.")
    try:
        body = orjson.loads(content)
    except orjson.JSONDecodeError:
        body = _parse_leniently(content, settings)
    if not isinstance(body, dict):
        raise InvalidRequest("The request must be a JSON object.")
    if containers > settings.max_json_depth:
        _check_depth(body, settings)
    return body if nulls else {name: value for name, value in body.items() if value is not None}


def _parse_leniently(content: bytes, settings: Settings) -> Any:
    """Takes a BOM, UTF-16, and the half of an emoji that JavaScript leaves when it cuts a text."""
    try:
        body = json.loads(content, parse_constant=_refuse_constant, strict=False)
        _check_depth(body, settings)
        text = json.dumps(body, ensure_ascii=False, allow_nan=False)
        return orjson.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
    except RecursionError:
        raise _too_deep(settings) from None
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at character {error.pos}" if content.strip() else "it is empty"
    except UnicodeDecodeError:
        problem = "it is not UTF-8 or UTF-16 text"
    except ValueError:
        problem = "a number in it is too large"
    raise InvalidRequest(f"The request is not valid JSON: {problem}.")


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
        return fields.model_validate(body)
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
