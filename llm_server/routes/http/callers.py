"""Who is calling: their address, their key, and what of their request may be stored."""

import logging
import re
from functools import lru_cache
from urllib.parse import parse_qs
from wsgiref.types import WSGIEnvironment

from flask import current_app, has_app_context

from llm_server.accounts.access import check_key, needs_key
from llm_server.accounts.access_cache import blocked
from llm_server.accounts.addresses import PRIVATE_NETWORKS, Address, is_within, parse_address
from llm_server.accounts.caller import Caller, assign, check_tier
from llm_server.config.schema import Settings
from llm_server.errors import Forbidden, Unauthorized, Unavailable
from llm_server.routes.http import context
from llm_server.routes.http.paths import PATH_KEY, PREFIX
from llm_server.routes.http.web_pages import check_origin
from llm_server.services import Services
from llm_server.util.redaction import REDACTED, looks_issued, without_keys

log = logging.getLogger(__name__)

_CREDENTIALS = "AUTH|KEY|TOKEN|SECRET|COOKIE|PASS|SESSION|JWT|SIGNATURE|PROTOCOL"
_STORABLE_HEADER = re.compile(rf"^HTTP_(?!.*(?:{_CREDENTIALS})).+", re.MULTILINE)
_FORWARDING_HEADERS = (
    *("HTTP_X_FORWARDED_FOR", "HTTP_FORWARDED", "HTTP_X_REAL_IP"),
    *("HTTP_CF_CONNECTING_IP", "HTTP_TRUE_CLIENT_IP"),
)
_MAX_HEADERS = 40
_MAX_HEADER = 500
_MIN_SECRET = 8  # shorter ones are placeholders such as "x", and would match ordinary text


class Addresses:
    def __init__(self) -> None:
        self._parse = lru_cache(maxsize=4096)(parse_address)
        self._warned = False

    def caller(self, environ: WSGIEnvironment, settings: Settings) -> Caller:
        """The forwarding header is read from the right: only that end was written by our proxies.
        A peer with no address came through a Unix socket, so it is one of them."""
        found = self._parse(environ.get("REMOTE_ADDR", ""))
        header = "HTTP_" + settings.client_ip_header.upper().replace("-", "_")
        hops = environ[header].split(",") if environ.get(header) else []
        # A proxy that names its client only in another header hides who that is.
        names = (name for name in _FORWARDING_HEADERS if name != header)
        others = [environ[name] for name in names if name in environ]
        is_hidden = bool(others) and not (hops and all(map(self._names_only_private, others)))
        while hops and (not found or is_within(found[0], settings.trusted_proxies)):
            if not (hop := self._parse(hops[-1].strip()[:64])):
                break
            found = hop
            hops.pop()
        if hops and found and found[1] == environ["REMOTE_ADDR"].removeprefix("::ffff:"):
            self._warn_once(found, settings)
        is_local = not (hops or is_hidden) and (not found or is_within(found[0], PRIVATE_NETWORKS))
        address, network = found[1:] if found else ("local", "local")
        return Caller(address, network, is_local=is_local)

    def _names_only_private(self, header: str) -> bool:
        named = filter(None, map(self._parse, re.split(r'[\s,;="]+', header[:256])))
        return all(is_within(address, PRIVATE_NETWORKS) for address, _, _ in named)

    def refuse_if_blocked(self, caller: Caller, settings: Settings) -> None:
        found = settings.blocked_addresses and self._parse(caller.address)
        if found and is_within(found[0], settings.blocked_addresses):
            raise blocked()
        if has_app_context() and (block := context.services().access.block_of(caller.address)):
            raise blocked(block.ends_at)

    def _warn_once(self, peer: tuple[Address, str, str], settings: Settings) -> None:
        if not self._warned and not is_within(peer[0], settings.trusted_proxies):
            self._warned = True
            log.warning(
                "Ignoring %s from %s, which is not in trusted_proxies. If it is your proxy, "
                "add it: until then its users count as one caller from the internet.",
                settings.client_ip_header,
                peer[1],
            )


def addresses() -> Addresses:
    found: Addresses = current_app.extensions["llm_server.addresses"]
    return found


def offered_keys(environ: WSGIEnvironment) -> list[str]:
    """There can be several: a client that is given its key in the URL may add a placeholder."""
    scheme, _, token = environ.get("HTTP_AUTHORIZATION", "").strip().partition(" ")
    offered = [
        environ.get(PATH_KEY, ""),
        token if scheme.lower() == "bearer" or looks_issued(token) else "" if token else scheme,
        environ.get("HTTP_X_API_KEY", ""),
    ]
    if query := environ.get("QUERY_STRING"):
        offered += parse_qs(query).get("key", ())
    return [key for secret in offered if (key := secret.strip())]


def identify(caller: Caller, secrets: list[str], services: Services) -> None:
    key = next(filter(None, map(services.access.find_key, secrets)), None)
    assign(caller, key, services.settings)
    caller.has_damaged_key = not key and any(map(looks_issued, secrets))


def check_access(
    caller: Caller,
    secrets: list[str],
    environ: WSGIEnvironment,
    settings: Settings,
    required: bool | None = None,
) -> None:
    """Unless `required` says so, the config decides whether this caller needs a key."""
    is_required = needs_key(caller, settings) if required is None else required
    check_key(caller, sent=bool(secrets), required=is_required)
    check_tier(caller.key, settings)
    if not caller.key and required is None and settings.auth_required is None:
        check_origin(environ, settings)


def user_of(
    caller: Caller, environ: WSGIEnvironment, secrets: list[str], services: Services
) -> str:
    if not ((key := caller.key) and key.user_header):
        return ""
    told = environ.get("HTTP_" + key.user_header.upper().replace("-", "_"), "")
    told = _storable(told.encode("latin-1").decode(errors="replace"), secrets)
    is_private = key.no_log or not services.settings.log_prompts
    salt = next(filter(services.access.find_key, secrets)) if is_private else ""
    return services.users.name_of(key.id, told, salt)


def optional_caller(environ: WSGIEnvironment, services: Services) -> Caller:
    """Discovery refuses nobody, so here a key that cannot be checked counts as none."""
    caller = addresses().caller(environ, services.settings)
    try:
        identify(caller, offered_keys(environ), services)
        check_tier(caller.key, services.settings)
    except (Unavailable, Forbidden):
        assign(caller, None, services.settings)
    return caller


def known_caller(
    environ: WSGIEnvironment, services: Services, required: bool | None = None
) -> Caller:
    """Checks the caller on a route that has no RequestHandler, and limits guessing at keys."""
    caller = addresses().caller(environ, services.settings)
    identify(caller, secrets := offered_keys(environ), services)
    try:
        check_access(caller, secrets, environ, services.settings, required)
    except Unauthorized as error:
        raise services.recorder.rejections.answer_to(caller.network, error) from None
    return caller


def storable_headers(environ: WSGIEnvironment, secrets: list[str]) -> dict[str, str]:
    names = _STORABLE_HEADER.findall("\n".join(environ))[:_MAX_HEADERS]
    # Cleaned as one text, which is several times cheaper. No header can hold a newline.
    values = _storable("\n".join([environ[name] for name in names]), secrets).split("\n")
    pairs = zip(names, values, strict=False)
    return {name[5:].lower().replace("_", "-"): value[:_MAX_HEADER] for name, value in pairs}


def storable_url(environ: WSGIEnvironment, secrets: list[str]) -> str:
    prefix = environ.get(PREFIX) and f"/{environ[PREFIX]}"
    return _storable(f"{prefix}{environ['PATH_INFO']}", secrets)


def _storable(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        if len(secret) >= _MIN_SECRET:
            text = text.replace(secret, REDACTED)
    return without_keys(text)
