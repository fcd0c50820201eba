"""The form of the keys that we issue, and how keys are kept out of whatever gets written."""

import hashlib
import re
import secrets

# The fixed prefix lets a key be recognised and removed wherever a user may have pasted it.
KEY_PREFIX = "sk-llm-"
REDACTED = "[redacted]"

_ISSUED_KEY = re.compile(KEY_PREFIX + "[0-9a-f]{8,40}")  # also one that was cut short
_KEY_IN_URL = re.compile(r"(/key/|[?&]key=)[^/&\s'\"]+")


def new_key() -> str:
    return KEY_PREFIX + secrets.token_hex(20)


def digest(secret: str) -> str:
    # Issued keys hold 160 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def without_issued_keys(text: str) -> str:
    return _ISSUED_KEY.sub(REDACTED, text) if KEY_PREFIX in text else text


def without_keys(text: str) -> str:
    """Also removes keys of any form from URLs. For logs and headers, never for users' prose."""
    text = without_issued_keys(text)
    return _KEY_IN_URL.sub(rf"\1{REDACTED}", text) if "key" in text else text
