"""What the wire needs to know of an engine. The config's BackendSettings is one."""

from typing import Protocol


class Endpoint(Protocol):
    @property
    def backend_url(self) -> str: ...

    @property
    def address(self) -> str:
        """The URL without any user name and password."""

    @property
    def api_key(self) -> str | None: ...
