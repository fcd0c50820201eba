"""`/api/join`."""

from flask import Blueprint, Response, request
from typing_extensions import TypedDict

from llm_server.routes.description import JSON, Dialect, Error, Operation
from llm_server.routes.http.body import read_object, validated
from llm_server.routes.http.context import json_response, services
from llm_server.routes.http.joining import JoinFields, join

blueprint = Blueprint("invites", __name__)


class Joined(TypedDict):
    key: str
    id: str
    name: str
    tier: str | None


@blueprint.post("/join")
def accept() -> Response:
    """Turn an invite into a key, which is shown only this once."""
    secret, key = join(validated(JoinFields, read_object(request.environ, services().settings)))
    response = json_response({"key": secret, "id": key.id, "name": key.name, "tier": key.tier})
    response.headers["Cache-Control"] = "no-store"
    return response


DIALECT = Dialect(
    blueprint,
    {
        "accept": Operation(
            {JSON: Joined},
            (400, 408, 413, 415, 429, 503),
            JoinFields,
            {
                403: (
                    "The invite is spent, expired or revoked, or the address is blocked.",
                    JSON,
                    Error,
                ),
                404: ("The invite is unknown.", JSON, Error),
            },
            {"code": "inv-llm-CODE", "name": "Ann"},
        )
    },
)
