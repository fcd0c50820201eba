"""Who may use this server, and what the others are told."""

from llm_server.accounts.caller import ANONYMOUS, Caller
from llm_server.config.schema import Settings
from llm_server.database.keys import Key
from llm_server.errors import Forbidden, Unauthorized

_HOW_TO_GET_A_KEY = "Ask this server's admin for a key or an invite link."


def needs_key(caller: Caller, settings: Settings) -> bool:
    if settings.auth_required is not None:
        return settings.auth_required
    return not (caller.is_local or ANONYMOUS in settings.tiers)


def who_may_use(settings: Settings) -> str:
    if settings.auth_required:
        return "Only callers with a key may use this server."
    if settings.auth_required is False:
        return "Anyone who reaches this server may use it without a key, and so may any web page."
    if ANONYMOUS in settings.tiers:
        return "Anyone who reaches this server may use it without a key, in the tier anonymous."
    return "This machine and private networks may use this server; everyone else needs a key."


def revoked() -> Unauthorized:
    return Unauthorized("This API key has been revoked.", code="revoked_api_key")


def suspended(key: Key) -> Forbidden:
    why = (
        "The admin has suspended it."
        if key.suspended
        else (
            "You have left the community, lost your role, or withdrawn this server's access. "
            "If that is no longer so, sign in again on the status page."
        )
    )
    return Forbidden(f"Your account is suspended. {why}", code="member_suspended")


def check_key(caller: Caller, *, sent: bool, required: bool) -> None:
    """Unless a key is required, a placeholder counts as none: the OpenAI SDK always sends one."""
    if key := caller.key:
        if key.revoked:
            raise revoked()
        if key.is_suspended:
            raise suspended(key)
        if key.state == "expired":
            raise Unauthorized("This API key has expired.", code="expired_api_key")
    elif caller.has_damaged_key:
        raise Unauthorized(
            "This API key is invalid: the server does not know it. Check that all of it was "
            "copied. An invite is no key: open its link to get one."
        )
    elif required and sent:
        raise Unauthorized(
            f"This API key is invalid: the server does not know it. {_HOW_TO_GET_A_KEY}"
        )
    elif required:
        raise Unauthorized(
            f"An API key is required, and it is missing. {_HOW_TO_GET_A_KEY}",
            code="missing_api_key",
        )
