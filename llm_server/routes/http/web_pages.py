"""Which web pages may call without a key.

A browser lets any page call a server on the visitor's own network, and names that page in the
Origin header. A page can also point its own DNS name at such a server, so a Host that agrees with
the Origin does not by itself show that the page is ours.
"""

import re
from urllib.parse import SplitResult, urlsplit
from wsgiref.types import WSGIEnvironment

from llm_server.accounts.addresses import is_within, parse_address
from llm_server.config.schema import Settings
from llm_server.errors import Forbidden

_KNOWN_CLIENTS = ("https://lite.koboldai.net",)
# No stranger can register a name under these.
_LOCAL_DOMAINS = re.compile(r"\.(local|lan|home|home\.arpa|internal|localdomain|fritz\.box)$")
_DEFAULT_PORTS = {"http": 80, "https": 443}


def check_origin(environ: WSGIEnvironment, settings: Settings) -> None:
    origin = environ.get("HTTP_ORIGIN", "").lower()
    if origin and not _is_allowed(origin, environ, settings):
        raise Forbidden(
            f"The web page {origin[:100]} may not use this server without a key. Enter a key "
            "there, or have the admin add the page to allowed_origins.",
            code="origin_not_allowed",
        )


def _is_allowed(origin: str, environ: WSGIEnvironment, settings: Settings) -> bool:
    if origin in _KNOWN_CLIENTS or not {origin, "*"}.isdisjoint(settings.allowed_origins):
        return True
    try:
        page = urlsplit(origin)
        if page.scheme not in _DEFAULT_PORTS:
            # Apps and extensions have schemes of their own. Any site can send "null".
            return bool(page.scheme)
        return _is_on_this_machine(page.hostname or "") or _is_our_page(page, environ, settings)
    except ValueError:
        return False


def _is_on_this_machine(host: str) -> bool:
    found = parse_address(host)
    return found[0].is_loopback if found else f".{host}".endswith(".localhost")


def _is_our_page(page: SplitResult, environ: WSGIEnvironment, settings: Settings) -> bool:
    host = page.hostname or ""
    if settings.public_url and host == urlsplit(settings.public_url).hostname:
        return True
    is_local_name = parse_address(host) or "." not in host or _LOCAL_DOMAINS.search(host)
    if is_local_name and page.netloc == environ.get("HTTP_HOST", "").lower():
        return True
    # Under a public name, only a proxy on another port can have served our page.
    peer = parse_address(environ.get("REMOTE_ADDR", ""))
    is_own_port = str(page.port or _DEFAULT_PORTS[page.scheme]) == environ["SERVER_PORT"]
    is_forwarded = any(name.startswith("HTTP_X_FORWARDED_") for name in environ)
    is_proxied = peer and is_forwarded and is_within(peer[0], settings.trusted_proxies)
    if peer and (is_own_port or not is_proxied):
        return False
    asked = environ.get("HTTP_X_FORWARDED_HOST") or environ.get("HTTP_HOST", "")
    return bool(page.netloc == asked.partition(",")[0].strip().lower())
