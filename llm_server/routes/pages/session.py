"""The cookies of admins and members, and the forms that they may send."""

import hmac
from urllib.parse import parse_qsl

from flask import Response, g, request

from llm_server.database import sessions
from llm_server.database.keys import Key
from llm_server.errors import Forbidden
from llm_server.routes.http.context import services
from llm_server.routes.http.receiving import read_body
from llm_server.routes.pages.rendering import with_cookie
from llm_server.util.redaction import digest

ADMIN_COOKIE, MEMBER_COOKIE = "llm_server_admin", "llm_server_member"

_PATHS = {ADMIN_COOKIE: "/admin", MEMBER_COOKIE: "/"}
_MAX_FORM_BYTES = 65536


def signed_in_key() -> Key | None:
    cookie = request.cookies.get(ADMIN_COOKIE)
    return services().database.run(sessions.session_key, cookie) if cookie else None


def signed_in_member() -> sessions.MemberSession | None:
    cookie = request.cookies.get(MEMBER_COOKIE)
    return services().database.run(sessions.member_session, cookie) if cookie else None


def sign_in(response: Response, key: Key) -> Response:
    cookie = services().database.run(sessions.begin_session, key.id)
    return with_cookie(response, ADMIN_COOKIE, cookie, sessions.SESSION_SECONDS, "/admin")


def sign_member_in(response: Response, member: str, key_id: str | None) -> Response:
    cookie = services().database.run(sessions.begin_member_session, member, key_id)
    return with_cookie(response, MEMBER_COOKIE, cookie, sessions.SESSION_SECONDS, "/")


def sign_out(response: Response, name: str) -> Response:
    services().database.run(sessions.end_session, request.cookies[name])
    return with_cookie(response, name, "", 0, _PATHS[name])


def csrf_token(name: str) -> str:
    """Only the cookie's holder can work it out, and any worker can check it."""
    return digest(f"csrf {request.cookies[name]}")


def read_form() -> dict[str, str]:
    if request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
        raise Forbidden("This form was sent from another site.")
    limits = services().settings.model_copy(update={"max_request_bytes": _MAX_FORM_BYTES})
    fields = parse_qsl(read_body(request.environ, limits).decode(errors="replace"))
    return {name: text for name, value in fields if (text := value.strip())}


def check_csrf_token() -> None:
    if not hmac.compare_digest(g.form.get("csrf", "").encode(), g.csrf.encode()):
        raise Forbidden("This form is out of date. Go back, reload the page and try again.")
