"""The admin pages' blueprint, and who gets into it."""

import re
from urllib.parse import quote

from flask import Blueprint, Response, g, request

from llm_server.accounts.access import who_may_use
from llm_server.database.sessions import has_admin
from llm_server.errors import ServerError, Unauthorized
from llm_server.routes.admin.access import admin_key
from llm_server.routes.http.context import services
from llm_server.routes.http.origin import is_secure, members_url, public_origin
from llm_server.routes.pages import session
from llm_server.routes.pages.admin.form_responses import go_to
from llm_server.routes.pages.rendering import page, take_news

blueprint = Blueprint("admin", __name__, url_prefix="/admin")


@blueprint.before_request
def require_admin() -> Response | None:
    if request.endpoint == "pages.admin.sign_in":
        return None
    if not (key := session.signed_in_key()):
        ended = Unauthorized("You were signed out, so nothing was changed. Sign in and try again.")
        return _sign_in_page(_asked_for(), ended if request.method == "POST" else None)
    g.admin, g.csrf = key, session.csrf_token(session.ADMIN_COOKIE)
    g.access = who_may_use(services().settings)
    if request.method == "POST":
        g.form = session.read_form()
        session.check_csrf_token()
    elif request.endpoint != "pages.admin.activity":
        g.news = take_news()
    return None


def _asked_for() -> str:
    if request.method != "GET":
        return ""
    query = quote(request.query_string, safe="%&=+")
    return quote(request.path.removeprefix("/admin")) + (query and f"?{query}")


@blueprint.route("/sign-in", methods=["GET", "POST"])
def sign_in() -> Response:
    if request.method != "POST":
        return go_to("")
    form = session.read_form()
    wanted = form.get("next", "")
    path = wanted if re.fullmatch(r"(/[\w-][\w.-]*)*(\?[!-~]*)?", wanted, re.ASCII) else ""
    try:
        key = admin_key(form.get("key", ""))
    except ServerError as error:
        return _sign_in_page(path, error)
    return session.sign_in(go_to(path), key)


def _sign_in_page(path: str, error: ServerError | None = None) -> Response:
    is_open = services().database.run(has_admin)
    # Over plain HTTP a browser would drop the cookie, and show this page again with no reason.
    secure_url = members_url() if is_secure() and public_origin().scheme == "http" else None
    response = page("admin/sign_in.html", error, is_open=is_open, next=path, secure_url=secure_url)
    response.status_code = (error or Unauthorized).status
    return response


@blueprint.post("/sign-out")
def sign_out() -> Response:
    return session.sign_out(go_to(""), session.ADMIN_COOKIE)
