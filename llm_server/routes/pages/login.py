"""How a member signs in: with the provider, with one of their keys, or by the admin's link."""

import hmac
import logging

import orjson
from cryptography.fernet import InvalidToken
from flask import Blueprint, Response, request

from llm_server.accounts.access import suspended
from llm_server.config.schema import SignInSettings
from llm_server.database import sessions, switches
from llm_server.database.keys import Key
from llm_server.errors import Forbidden, InvalidRequest, NotFound, ServerError, Unavailable
from llm_server.generation import Json
from llm_server.routes.admin.access import count_attempt
from llm_server.routes.http.callers import check_access, identify, optional_caller
from llm_server.routes.http.context import services
from llm_server.routes.http.origin import members_url, public_origin
from llm_server.routes.pages import session
from llm_server.routes.pages.rendering import page, redirect, with_cookie
from llm_server.sign_in.errors import GrantRefused, ProviderDown
from llm_server.sign_in.membership import cipher_of, provider_of
from llm_server.util.redaction import digest

log = logging.getLogger(__name__)

blueprint = Blueprint("login", __name__)

_FLOW_COOKIE = "llm_server_login"
_FLOW_SECONDS = 600
_ATTEMPTS_PER_MINUTE = 30  # A whole class may sign in from one address.


@blueprint.get("/login")
def login() -> Response:
    return to_provider() if services().settings.sign_in else sign_in_page()


def to_provider(member: str = "") -> Response:
    """With a `member`, the person's identity is to be linked to that one."""
    settings = _provider_settings()
    if not member and members_url() != public_origin().url and "moved" not in request.args:
        # The provider returns to `public_url`, where a cookie of this address would be missing.
        return Response(status=303, headers={"Location": f"{members_url()}/login?moved"})
    begun = provider_of(settings).begin(_callback_url()) | {"member": member}
    url = begun.pop("url")
    # A form may lead only to this site, so linking goes through a page.
    response = (
        page("me/leaving.html", url=url)
        if member
        else Response(status=302, headers={"Location": url})
    )
    response.headers["Cache-Control"] = "no-store"
    sealed = cipher_of(settings).encrypt(orjson.dumps(begun)).decode()
    return with_cookie(response, _FLOW_COOKIE, sealed, _FLOW_SECONDS, "/login")


@blueprint.get("/login/callback")
def callback() -> Response:
    settings = _provider_settings()
    begun = _begun(settings)
    if not (code := request.args.get("code")):
        raise Forbidden("You did not allow the sign-in, or the provider refused it.")
    count_attempt("login", _ATTEMPTS_PER_MINUTE)
    if not services().database.run(switches.claim_form, digest(begun["state"])):
        raise InvalidRequest("This sign-in has been used already. Start again.")
    signed_in = session.signed_in_member()
    if begun["member"] and begun["member"] != (signed_in and signed_in.member):
        raise Forbidden("You were signed out before the link was made. Sign in, and try again.")
    member = services().membership.admit(settings, _callback_url(), code, begun)
    return with_cookie(_welcome(member), _FLOW_COOKIE, "", 0, "/login")


def _begun(settings: SignInSettings) -> Json:
    """Only the browser that began a sign-in has the cookie that goes with its state."""
    problem = "This sign-in has expired, or was begun in another browser. Start again."
    try:
        sealed = request.cookies.get(_FLOW_COOKIE, "").encode()
        begun = dict(orjson.loads(cipher_of(settings).decrypt(sealed, _FLOW_SECONDS)))
    except InvalidToken:
        raise InvalidRequest(problem) from None
    if not hmac.compare_digest(begun["state"].encode(), request.args.get("state", "").encode()):
        raise InvalidRequest(problem)
    return begun


@blueprint.post("/login")
def with_key() -> Response:
    secret = session.read_form().get("key", "")
    count_attempt("login", _ATTEMPTS_PER_MINUTE)
    caller = optional_caller(request.environ, services())
    identify(caller, [secret], services())
    check_access(caller, [secret], request.environ, services().settings, required=True)
    assert caller.key, "it was required"
    if caller.key.is_restricted:
        raise Forbidden(
            "This key has limits of its own, or is shared by a bot's users, so it cannot manage "
            "its member's account. The status page shows what is left of it."
        )
    return _welcome(caller.key, caller.key.id)


@blueprint.route("/join/as/<code>", methods=["GET", "POST"])
def with_link(code: str) -> Response:
    """Chat apps fetch links to preview them, so only the page's form spends one."""
    if is_sent := request.method == "POST":
        session.read_form()
    member_id = services().database.run(sessions.member_of_link, code, spend=is_sent)
    if not (member := services().access.key_by_id(member_id)):
        raise NotFound("This link's member no longer exists.")
    return _welcome(member) if is_sent else page("me/link.html", member=member)


def sign_in_page(error: ServerError | None = None) -> Response:
    return page("me/sign_in.html", error)


def _welcome(member: Key, key_id: str | None = None) -> Response:
    if member.is_suspended:
        raise suspended(member)
    return session.sign_member_in(redirect("/me"), member.member, key_id)


def _provider_settings() -> SignInSettings:
    if not (settings := services().settings.sign_in):
        raise NotFound("This server has no sign-in provider.")
    return settings


def _callback_url() -> str:
    return f"{members_url()}/login/callback"


@blueprint.errorhandler(GrantRefused)
def refused_code(_: GrantRefused) -> Response:
    return sign_in_page(
        InvalidRequest("The provider did not accept this sign-in's code. Start again.")
    )


@blueprint.app_errorhandler(ProviderDown)
def provider_down(error: ProviderDown) -> Response:
    log.warning("A sign-in failed at the provider: %s.", error)
    wait = error.retry_after or 60
    message = f"The sign-in provider is busy or not available: {error}. Try again in {wait:g} s."
    return sign_in_page(Unavailable(message, retry_after=wait))


blueprint.register_error_handler(ServerError, sign_in_page)
