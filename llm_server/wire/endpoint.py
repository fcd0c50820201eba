"""What an engine's class and its transport know of its entry in the config's `cluster`."""

from typing import Protocol


class EngineSettings(Protocol):
    @property
    def backend_url(self) -> str: ...

    @property
    def address(self) -> str: ...  # It is the URL without any user name and password.

    @property
    def api_key(self) -> str | None: ...

    @property
    def mode(self) -> str | None: ...

    @property
    def model(self) -> str | None: ...

    @property
    def context_size(self) -> int | None: ...

    @property
    def stream_url(self) -> str | None: ...

    @property
    def do_sample(self) -> bool: ...

    @property
    def swaps_models(self) -> bool | None: ...
