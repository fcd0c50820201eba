"""An admin's cookie, and the forms that it may send."""

import hmac
from urllib.parse import parse_qsl

from flask import Response, g, request

from llm_server.database.keys import Key
from llm_server.database.sessions import SESSION_SECONDS, begin_session, end_session, session_key
from llm_server.errors import Forbidden
from llm_server.routes.http.context import services
from llm_server.routes.http.origin import is_secure, public_origin
from llm_server.routes.http.receiving import read_body
from llm_server.util.redaction import digest

_COOKIE = "llm_server_admin"
_MAX_FORM_BYTES = 65536


def signed_in_key() -> Key | None:
    cookie = request.cookies.get(_COOKIE)
    return services().database.run(session_key, cookie) if cookie else None


def sign_in(response: Response, key: Key) -> Response:
    cookie = services().database.run(begin_session, key.id)
    return with_cookie(response, _COOKIE, cookie, SESSION_SECONDS)


def sign_out(response: Response) -> Response:
    services().database.run(end_session, request.cookies[_COOKIE])
    return with_cookie(response, _COOKIE, "", 0)


def with_cookie(response: Response, name: str, value: str, seconds: int) -> Response:
    path = f"{public_origin().root}/admin"
    response.set_cookie(
        name, value, seconds, path=path, secure=is_secure(), httponly=True, samesite="Strict"
    )
    return response


def csrf_token() -> str:
    """Only the cookie's holder can work it out, and any worker can check it."""
    return digest(f"csrf {request.cookies[_COOKIE]}")


def read_form() -> dict[str, str]:
    if request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
        raise Forbidden("This form was sent from another site.")
    limits = services().settings.model_copy(update={"max_request_bytes": _MAX_FORM_BYTES})
    fields = parse_qsl(read_body(request.environ, limits).decode(errors="replace"))
    return {name: text for name, value in fields if (text := value.strip())}


def check_csrf_token() -> None:
    if not hmac.compare_digest(g.form.get("csrf", "").encode(), g.csrf.encode()):
        raise Forbidden("This form is out of date. Go back, reload the page and try again.")
