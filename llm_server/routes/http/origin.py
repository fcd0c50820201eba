"""This server's address as the visitor sees it, which a reverse proxy changes."""

import re
from typing import NamedTuple

from flask import request

from llm_server.accounts.addresses import is_within, parse_address
from llm_server.routes.http.context import services


class Origin(NamedTuple):
    scheme: str
    host: str
    root: str  # the path under which a proxy serves us; usually empty

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.host}{self.root}"


def public_origin() -> Origin:
    return Origin(
        _forwarded("Proto", "https?") or request.scheme,
        _forwarded("Host", r"[\w.:\[\]-]+") or request.host,
        _forwarded("Prefix", r"(/[\w.~-]+)+/?").rstrip("/"),
    )


def members_url() -> str:
    """Returns what to give others, who may not reach us the way that this visitor does."""
    return services().settings.public_url or public_origin().url


def is_secure() -> bool:
    return public_origin().scheme == "https" or members_url().lower().startswith("https:")


def _forwarded(name: str, form: str) -> str:
    value = request.headers.get(f"X-Forwarded-{name}", "").partition(",")[0].strip()
    return value if re.fullmatch(form, value, re.ASCII) and _from_our_proxy() else ""


def _from_our_proxy() -> bool:
    peer = parse_address(request.remote_addr or "")  # A Unix socket has no address.
    return not peer or is_within(peer[0], services().settings.trusted_proxies)
