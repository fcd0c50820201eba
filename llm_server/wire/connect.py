"""Opens the sockets on which generations and websockets are streamed."""

import os
import socket
import ssl
from urllib.parse import SplitResult

import urllib3
from requests.utils import DEFAULT_CA_BUNDLE_PATH
from urllib3.connection import HTTPConnection, HTTPSConnection

from llm_server.wire.failures import ConnectError


def dial(url: SplitResult, timeout: float) -> socket.socket:
    """Returns a socket with no timeout, or raises Unreachable."""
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
        raise ConnectError("cannot be reached", f"SSLError: {error.reason}") from None
    except (OSError, urllib3.exceptions.HTTPError) as error:
        raise ConnectError("cannot be reached", type(error).__name__) from None
    opened: socket.socket = opener.sock
    opened.settimeout(None)
    return opened


def host_header(url: SplitResult) -> str:
    return url.netloc.rpartition("@")[2].encode("idna").decode()


def ca_bundle() -> str:
    return os.environ.get("REQUESTS_CA_BUNDLE") or DEFAULT_CA_BUNDLE_PATH
