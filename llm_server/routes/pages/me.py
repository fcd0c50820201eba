"""A member's own page: their limits, usage, keys and choices. Each change is a plain form."""

import logging
import time
from collections import Counter
from functools import partial

from flask import Blueprint, Response, g, request

from llm_server.accounts import erasing
from llm_server.accounts.admin_warnings import ONLY_ADMIN, leaves_no_admin
from llm_server.accounts.caller import Caller, assign
from llm_server.accounts.limits import limits_of
from llm_server.accounts.routing import has_consented
from llm_server.database import keys, members
from llm_server.database.credits import credit_of
from llm_server.database.erasure import member_subject
from llm_server.database.identities import identity_of
from llm_server.database.keys import Key, KeyChanges, MemberChanges
from llm_server.database.usage import DAY, day_of, usage_report
from llm_server.errors import Forbidden, NeedsConfirming, NotFound, ServerError, Unauthorized
from llm_server.generation import Json
from llm_server.queue.rpc import FLUSH
from llm_server.routes.admin.access import count_attempt
from llm_server.routes.http.callers import addresses
from llm_server.routes.http.context import services
from llm_server.routes.http.models import allowed_models
from llm_server.routes.pages import login, session
from llm_server.routes.pages.idempotency import only_once
from llm_server.routes.pages.rendering import page, redirect, take_news
from llm_server.routes.pages.status import how_to_connect, what_is_logged

log = logging.getLogger(__name__)

blueprint = Blueprint("me", __name__, url_prefix="/me")

_DAYS = 30
_CHANGES_PER_MINUTE = 30  # Every process of the cluster reads the keys again after each.
_ERASURES_PER_MINUTE = 2


@blueprint.before_request
def require_member() -> Response | None:
    access, signed_in = services().access, session.signed_in_member()
    member = signed_in and access.key_by_id(signed_in.member)
    key = signed_in and access.key_by_id(signed_in.key_id or "")
    has_good_key = key and key.state == "active" and not key.is_restricted
    if not (signed_in and member) or member.is_suspended or (signed_in.key_id and not has_good_key):
        ended = Unauthorized("You were signed out, so nothing was changed. Sign in and try again.")
        response = login.sign_in_page(ended if request.method == "POST" else None)
        response.status_code = Unauthorized.status
        return response
    g.caller = addresses().caller(request.environ, services().settings)
    assign(g.caller, member, services().settings)
    g.member, g.key_id, g.csrf = member, signed_in.key_id, session.csrf_token(session.MEMBER_COOKIE)
    if request.method == "POST":
        g.form = session.read_form()
        session.check_csrf_token()
        count_attempt("changes", _CHANGES_PER_MINUTE, member.id)
    return None


@blueprint.get("/", strict_slashes=False)
def home() -> Response:
    return _home()


@blueprint.errorhandler(ServerError)
def refusal(error: ServerError) -> Response:
    return _home(error) if "member" in g and error.status < 500 else page("error.html", error)


def _home(error: ServerError | None = None) -> Response:
    database, sign_in = services().database, services().settings.sign_in
    days = [day_of(time.time() - back * DAY) for back in reversed(range(_DAYS))]
    usage = database.run(usage_report, ("day", "model"), days[0], member=g.member.id)
    by_day = Counter[str]()
    for row in usage:
        by_day[row["day"]] += row["charged_tokens"]
    return page(
        "me/home.html",
        error,
        news=take_news(),
        keys=[key for key in _own_keys() if not key.revoked],
        may_manage=_may_manage,
        by_day={day: by_day[day] for day in days},
        usage=usage[::-1],
        identity=sign_in and database.run(identity_of, sign_in.address, g.member.id),
        is_lent=has_consented(g.caller.key, g.caller.tier),
        **_limits(),
        **what_is_logged(),
    )


@blueprint.get("/parts/limits")
def limits() -> Response:
    return page("me/limits.html", **_limits())


def _limits() -> Json:
    caller: Caller = g.caller
    settings = services().settings
    return {
        "member": caller.key,
        "tier": caller.tier,
        "use": services().quotas.use_of(caller.account),
        "credit": services().database.run(credit_of, caller.account),
        "lends": any(key.member == caller.account for key in services().access.lender_keys),
        "at_once": limits_of(caller, settings).held,
        "longest_reply": caller.within_length(settings.max_new_tokens),
        "models": [model.name for model in allowed_models(caller, services().cluster)],
        "renews_in": DAY - time.time() % DAY,
    }


@blueprint.post("/keys")
def add_key() -> Response:
    def issue() -> Json:
        changes = KeyChanges(member=g.member.id, label=members.printable(g.form.get("label", "")))
        return _shown_once(
            *services().database.run(keys.issue_key, changes, by_member=True), "made"
        )

    return _new_key_page(only_once(g.form, issue))


@blueprint.post("/keys/<key_id>/label")
def label_key(key_id: str) -> Response:
    changes = KeyChanges(label=members.printable(g.form.get("label", "")))
    services().database.run(keys.edit_key, _own_key(key_id).id, changes)
    return _changed(f"labelled key {key_id}", "The label is saved.")


@blueprint.post("/keys/<key_id>/rotate")
def rotate_key(key_id: str) -> Response:
    key = _own_key(key_id)
    if "confirm" not in g.form:
        return _ask(
            f"The present key {key.short_name} will stop working, and its requests will end.",
            "Rotate",
        )

    def rotate() -> Json:
        cookie = request.cookies[session.MEMBER_COOKIE]
        return _shown_once(*services().database.run(keys.rotate_key, key.id, cookie), "rotated")

    return _new_key_page(only_once(g.form, rotate))


@blueprint.post("/keys/<key_id>/revoke")
def revoke_key(key_id: str) -> Response:
    key = _own_key(key_id)
    if "confirm" not in g.form:
        danger = f"The key {key.short_name} will stop working for good, and its requests will end."
        if keys.may_administer(key) and leaves_no_admin(
            services().database.run(keys.load_keys).values(), lambda it: it.id == key.id
        ):
            danger += f" {ONLY_ADMIN}"
        if key.id == g.key_id:
            danger += " You signed in with it, so you will be signed out."
        return _ask(danger, "Revoke")
    services().database.run(keys.edit_key, key.id, KeyChanges(revoked=True))
    return _changed(f"revoked key {key.id}", f"The key {key.short_name} is revoked.")


@blueprint.post("/consent")
def consent() -> Response:
    agrees = g.form.get("lent") == "yes"
    services().database.run(members.edit_member, g.member.id, MemberChanges(lent=agrees))
    news = f"Lenders {'may now' if agrees else 'may no longer'} read your prompts."
    return _changed("changed their consent", news)


@blueprint.post("/erase")
def erase() -> Response:
    if "confirm" not in g.form:
        return _ask(
            "Your stored prompts, replies and addresses will be gone for good. Usage totals stay.",
            "Erase",
        )
    count_attempt("erasures", _ERASURES_PER_MINUTE, g.member.id)
    database, flush = services().database, partial(services().rpc.announce_change, FLUSH)
    erased = erasing.erase(
        database, services().settings, database.run(member_subject, g.member.id), flush
    )
    log.info("Member %s erased their rows.", g.member.id)
    return redirect("/me", erased.warning or "Your text is erased.")


@blueprint.post("/link")
def link() -> Response:
    return login.to_provider(g.member.id)


@blueprint.post("/sign-out")
def sign_out() -> Response:
    return session.sign_out(redirect("/"), session.MEMBER_COOKIE)


def _own_keys() -> list[Key]:
    return services().access.keys_of(g.member.id)


def _may_manage(key: Key) -> bool:
    """Rotating shows a key, which would give its rights to whoever signed in with a plainer one."""
    return key.id == g.key_id or not (key.admin or key.lender or key.user_header)


def _own_key(key_id: str) -> Key:
    if not (
        key := next((key for key in _own_keys() if key.id == key_id and not key.revoked), None)
    ):
        raise NotFound("You have no such key.")
    if not _may_manage(key):
        raise Forbidden(
            "That key has special rights. Sign in with it to change it, or ask the admin."
        )
    return key


def _shown_once(secret: str, key: Key, deed: str) -> Json:
    services().rpc.announce_change()
    log.info("Member %s %s key %s.", g.member.id, deed, key.id)
    return {"token": secret, "name": key.short_name}


def _new_key_page(key: Json) -> Response:
    return page("me/new_key.html", key=key, **how_to_connect(g.caller))


def _changed(deed: str, news: str) -> Response:
    services().rpc.announce_change()
    log.info("Member %s %s.", g.member.id, deed)
    return redirect("/me", news)


def _ask(question: str, deed: str) -> Response:
    return page("question.html", NeedsConfirming(question), deed=deed, back="/me")
