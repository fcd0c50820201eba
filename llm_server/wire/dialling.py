"""The one place that opens a connection to an engine. All else takes a `Dial` and speaks on its
socket, so an engine that is reached some other way needs only another of these."""

import os
import socket
import ssl
from collections.abc import Callable
from urllib.parse import SplitResult

import urllib3
from requests.utils import DEFAULT_CA_BUNDLE_PATH
from urllib3.connection import HTTPConnection, HTTPSConnection

from llm_server.wire.failures import Unreachable

# Takes a URL and the seconds to wait. Gives a socket with no timeout, or raises Unreachable.
Dial = Callable[[SplitResult, float], socket.socket]


def dial(url: SplitResult, timeout: float) -> socket.socket:
    host = url.hostname or ""
    if url.scheme in ("https", "wss"):
        opener: HTTPConnection = HTTPSConnection(
            host, url.port, timeout=timeout, ca_certs=ca_bundle()
        )
    else:
        opener = HTTPConnection(host, url.port, timeout=timeout)
    try:
        opener.connect()
    except ssl.SSLError as error:
        raise Unreachable("cannot be reached", f"SSLError: {error.reason}") from None
    except (OSError, urllib3.exceptions.HTTPError) as error:
        raise Unreachable("cannot be reached", type(error).__name__) from None
    opened: socket.socket = opener.sock
    opened.settimeout(None)
    return opened


def host_header(url: SplitResult) -> str:
    return url.netloc.rpartition("@")[2].encode("idna").decode()


def ca_bundle() -> str:
    return os.environ.get("REQUESTS_CA_BUNDLE") or DEFAULT_CA_BUNDLE_PATH
