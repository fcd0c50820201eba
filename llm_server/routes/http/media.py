"""Which links to media may reach an engine."""

from llm_server.config.schema import Settings
from llm_server.errors import InvalidRequest
from llm_server.text.chats import Image


def image_at(url: str, settings: Settings) -> Image:
    check_link(url, "image", settings)
    return Image(url)


def check_link(url: str, kind: str, settings: Settings) -> None:
    """An engine fetches any other URL from inside the admin's network."""
    if url.startswith("data:"):
        return
    # A plain prefix, so that no parser can read another host out of it than we did.
    starts = (
        f"{scheme}://{host}/"
        for scheme in ("https", "http")
        for host in settings.allowed_media_hosts
    )
    if not url.startswith(tuple(starts)):
        hosts = "".join(f", or a link to {host}" for host in settings.allowed_media_hosts)
        raise InvalidRequest(f"The {kind} must be a data: URL{hosts}.", field="messages")
