"""The request log, and one request of it."""

import contextlib
import re
from datetime import datetime, timedelta
from typing import get_args
from urllib.parse import urlencode

import orjson
from flask import Response, g

from llm_server.accounts.addresses import parse_address
from llm_server.accounts.erasing import subject_of
from llm_server.database.browsing import Outcome
from llm_server.database.members import NO_KEY
from llm_server.database.transcripts import reply_parts, turns_of
from llm_server.errors import InvalidRequest
from llm_server.generation import Json
from llm_server.routes.admin import actions, members
from llm_server.routes.http.context import services
from llm_server.routes.pages.admin.form_responses import ask, go_to, is_confirmed, reworded
from llm_server.routes.pages.admin.login import blueprint
from llm_server.routes.pages.rendering import page
from llm_server.text.searching import folded


@blueprint.get("/requests")
def requests() -> Response:
    wanted, names, error = actions.query(), members.key_names(), None
    try:
        log = actions.search_requests(_as_meant(wanted, names))
    except InvalidRequest as refusal:
        log, error = (
            {"next": None},
            reworded(refusal, {"since": "From", "until": "Until", "running_at": "Running at"}),
        )
    is_first_page = wanted.pop("cursor", None) is None
    return page(
        "admin/requests.html",
        error,
        log=log,
        wanted=wanted,
        newest=None if is_first_page else urlencode(wanted),
        older=log["next"] and urlencode(wanted | {"cursor": log["next"]}),
        names=names,
        models=services().cluster.models,
        backends=[backend.label for backend in services().cluster.backends.values()],
        outcomes=get_args(Outcome),
    )


def _as_meant(typed: dict[str, str], names: dict[str, str]) -> Json:
    """The form takes a name for a key and an address in any spelling, and counts Until's minute."""
    filters: Json = dict(typed)
    key = folded(typed.get("token", ""))
    if key == "no key":
        filters["token"] = NO_KEY
    elif key and key not in names and any(key in folded(name) for name in names.values()):
        filters["name"] = filters.pop("token")
    if address := parse_address(typed.get("ip", "")):
        filters["ip"] = address[1]
    if re.fullmatch(r".{10}T\d\d:\d\d", until := typed.get("until", "")):
        with contextlib.suppress(ValueError, OverflowError):
            filters["until"] = datetime.fromisoformat(until) + timedelta(minutes=1)
    return filters


@blueprint.get("/requests/<request_id>")
def one_request(request_id: str) -> Response:
    row = actions.one_request(request_id)
    address = parse_address(row["ip"])
    return page(
        "admin/request.html",
        row=row,
        network=address and address[2],
        turns=turns_of(row["api"], row["prompt"]),
        reply=reply_parts(row["response"]),
        parameters=_parsed(row["parameters"]),
        headers=_parsed(row["headers"]),
        names=members.key_names(),
    )


@blueprint.post("/erase")
def erase() -> Response:
    subject = subject_of(g.form.get("address"), g.form.get("request"))
    back = f"/requests/{subject.name}" if subject.kind == "request" else "/requests"
    keyless = f"all that came from {subject.name} without a key"
    what = f"request {subject.name}" if subject.kind == "request" else keyless
    if not is_confirmed():
        danger = f"The stored text, address and headers of {what} will be gone for good."
        return ask(f"{danger} Usage totals stay.", "Erase", back=back)
    erased = actions.erase(subject)
    return go_to(back, f"Rows erased of {what}: {erased['rows']:,}. {erased['warning'] or ''}")


def _parsed(stored: str | None) -> Json:
    try:
        return dict(orjson.loads(stored or "{}"))
    except (ValueError, TypeError):
        return {"cut short": stored}
