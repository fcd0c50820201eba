"""How a question to the sign-in provider can fail."""


class GrantRefused(Exception):
    """The provider no longer takes this person's code or token."""


class ProviderDown(Exception):
    """The provider gave no usable answer, which says nothing about the person."""

    def __init__(self, reason: str, retry_after: float | None = None) -> None:
        super().__init__(reason)
        self.retry_after = retry_after
