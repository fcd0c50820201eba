"""How an API describes itself. The app, `/openapi.json`, the banner and the status page's Connect
card are all made from these."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, NotRequired

from flask import Blueprint
from pydantic import BaseModel
from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from llm_server.generation import Json

JSON, TEXT = "application/json", "text/plain"

REFUSALS: Mapping[int, str] = {
    400: "The request is not valid, does not fit the context, or was flagged.",
    401: "The key is missing, unknown, expired or revoked.",
    403: "The address or web page is barred, or the key is spent or may not use this model.",
    404: "The model is unknown.",
    408: "The request's body did not arrive in time.",
    413: "The request is too large.",
    415: "The request is compressed.",
    429: "A limit was reached. See `Retry-After`.",
    503: "The server cannot do this now: a backend, the queue or the database is away or full.",
}


class Problem(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class Detail(TypedDict):
    msg: str
    type: str


class Error(TypedDict):
    error: Problem
    detail: NotRequired[Detail]
    result: NotRequired[str]


@dataclass(frozen=True)
class Operation:
    """`replies` holds a type for each media type, and `others` a description, a media type and a
    type for each further status."""

    replies: Mapping[str, object]
    refusals: tuple[int, ...] = ()
    request: type[BaseModel] | None = None
    others: Mapping[int, tuple[str, str, object]] = field(default_factory=dict)
    example: Json | None = None
    needs_body: bool = True
    needs_key: bool = False
    # Its RequestHandler refuses a blocked address itself, in the client's dialect and with a row.
    generates: bool = False
    error: object = Error


def generating(replies: Mapping[str, object], request: type[BaseModel], example: Json) -> Operation:
    return Operation(replies, tuple(REFUSALS), request, example=example, generates=True)


def counting(reply: object, request: type[BaseModel], example: Json) -> Operation:
    refusals = (400, 401, 404, 408, 413, 415, 429, 503)
    return Operation({JSON: reply}, refusals, request, example=example)


def about_a_model(reply: object) -> Operation:
    return Operation({JSON: reply}, (404, 503))


class Connection(NamedTuple):
    client: str
    where: str
    path: str
    is_websocket: bool = False

    def url(self, base: str) -> str:
        return (base.replace("http", "ws", 1) if self.is_websocket else base) + self.path


@dataclass(frozen=True)
class Dialect:
    blueprint: Blueprint
    operations: Mapping[str, Operation]  # by the name of the view
    connections: tuple[Connection, ...] = ()
    error: object = Error  # the type of its refusals

    def by_endpoint(self) -> dict[str, Operation]:
        return {
            f"{self.blueprint.name}.{view}": replace(operation, error=self.error)
            for view, operation in self.operations.items()
        }
