"""What backends are called."""

from llm_server.config.schema import Settings
from llm_server.util.redaction import digest

LENT_MARK = "lent:"  # before the key's id, in the id of a lent backend


def backend_name(backend_id: str, settings: Settings) -> str:
    """Returns the one name by which people know a backend. Its id may be its URL."""
    for number, entry in enumerate(settings.cluster, 1):
        if backend_id in (entry.id, entry.address):
            return entry.name or f"backend-{number}"
    if backend_id.startswith(LENT_MARK):
        return lent_name(backend_id)
    return f"removed-{digest(backend_id)[:6]}" if "://" in backend_id else backend_id


def lent_name(backend_id: str) -> str:
    key_id, _, instance = backend_id.removeprefix(LENT_MARK).partition(":")
    return f"lent-{key_id[:6]}-{instance[:4]}"
