"""The form of our keys and invites, and how they are kept out of whatever gets written."""

import hashlib
import re
import secrets

# The fixed prefix lets a key be recognised and removed wherever a user may have pasted it.
KEY_PREFIX = "sk-llm-"
INVITE_PREFIX = "inv-llm-"
IN_BOTH_PREFIXES = "-llm-"
REDACTED = "[redacted]"

_ISSUED_KEY = re.compile(f"(?:{KEY_PREFIX}|{INVITE_PREFIX})[0-9a-f]{{8,40}}")  # whole or cut short
_LIKE_ISSUED = re.compile("llm-[0-9a-f]{6}|^[0-9a-f]{40}$", re.IGNORECASE)
_KEY_IN_URL = re.compile(r"(/key/|/join/|[?&]key=)[^/&\s'\"]+")


def new_key() -> str:
    return KEY_PREFIX + secrets.token_hex(20)


def new_invite_code() -> str:
    return INVITE_PREFIX + secrets.token_hex(16)


def digest(secret: str) -> str:
    # Issued keys hold 160 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def looks_issued(secret: str) -> bool:
    """Tells a damaged copy of a key or an invite from a placeholder such as `none`."""
    return bool(_LIKE_ISSUED.search(secret))


def without_issued_keys(text: str) -> str:
    return _ISSUED_KEY.sub(REDACTED, text) if IN_BOTH_PREFIXES in text else text


def without_keys(text: str) -> str:
    """Also removes keys of any form from URLs. It is for logs and headers, not for users' prose."""
    text = without_issued_keys(text)
    return _KEY_IN_URL.sub(rf"\1{REDACTED}", text) if "key" in text or "/join/" in text else text
