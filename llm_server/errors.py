"""Errors. Each is raised where the problem is found; each API picks its shape on the wire."""

# What reading an engine's JSON raises when it is not of the promised shape.
MALFORMED = (AttributeError, LookupError, OverflowError, TypeError, ValueError)


_MAX_RETRY_SECONDS = 900


class SetupError(Exception):
    """Something that the admin must put right. The message is all that they are shown."""


class BackendError(Exception):
    """The engine failed. The message may be shown to anyone; `detail` is for the admin."""

    def __init__(self, message: str, detail: str = "", status: int | None = None) -> None:
        super().__init__(message)
        self.detail = detail
        self.status = status
        self.retry_after: float | None = None  # seconds for which it asked to be left alone

    def in_full(self) -> str:
        return f"{self} ({self.detail})" if self.detail else str(self)


class _Blaming:
    """This is a class for speed: it is entered for every token that is not plain text."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and issubclass(kind, MALFORMED):  # its message could quote users' text
            raise BackendError("sent an event of the wrong shape", kind.__name__) from None


def blaming_the_engine() -> _Blaming:
    """Surrounds code that reads an engine's events, and blames a wrong shape on the engine."""
    return _Blaming()


class ServerError(Exception):
    """Why a request was not served, in words that are safe to show to anyone."""

    status = 500
    code = "internal_error"
    outcome = "refused"

    def __init__(
        self,
        message: str,
        *,
        code: str | None = None,
        field: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code or self.code
        self.field = field
        self.retry_after = retry_after

    @property
    def is_worth_retrying(self) -> bool:
        """Told to wait for hours, an agent would sit in silence and not show the reason."""
        return self.retry_after is not None and self.retry_after <= _MAX_RETRY_SECONDS


class InternalError(ServerError):
    outcome = "failed"

    def __init__(self) -> None:
        super().__init__("The server made a mistake. Its admin can find the details in the log.")


class InvalidRequest(ServerError):
    status = 400
    code = "invalid_request"


class ContextTooLong(InvalidRequest):
    code = "context_length_exceeded"
    tokens = 0  # of the prompt, where we have counted them
    context = 0


class Flagged(InvalidRequest):
    code = "content_policy_violation"


class Unauthorized(ServerError):
    status = 401
    code = "invalid_api_key"


class Forbidden(ServerError):
    status = 403
    code = "forbidden"


class NotFound(ServerError):
    status = 404
    code = "not_found"


class NeedsConfirming(ServerError):
    """An admin's change that could do more than they mean."""

    status = 409
    code = "needs_confirming"


class RequestTimeout(ServerError):
    status = 408
    code = "request_timeout"


class TooLarge(ServerError):
    status = 413
    code = "request_too_large"


class UnsupportedEncoding(ServerError):
    status = 415
    code = "unsupported_encoding"


class TooManyRequests(ServerError):
    status = 429
    code = "rate_limit_exceeded"

    def __init__(self, message: str, *, limit: int, retry_after: float) -> None:
        super().__init__(message, retry_after=retry_after)
        self.limit = limit


class Unavailable(ServerError):
    status = 503
    code = "service_unavailable"


class GenerationFailed(Unavailable):
    code = "generation_failed"
    outcome = "failed"


class Crashed(GenerationFailed):
    """Only the log records this error, since the client just sees its connection close."""

    code = "interrupted"

    def __init__(self) -> None:
        super().__init__("The request was interrupted when the server's process died.")


class Cancelled(Unavailable):
    code = "cancelled"
    outcome = "cancelled"


class CutOff(Cancelled):
    """The caller was barred during the request, and gets the error that a new one would."""

    def __init__(self, refusal: ServerError) -> None:
        super().__init__(str(refusal), code=refusal.code)
        self.status = refusal.status


class Aborted(Cancelled):
    """The client itself asked to stop, so it gets the text so far and no error."""

    def __init__(self) -> None:
        super().__init__("The client stopped the generation.")


class ClientLeft(Cancelled):
    status = 499  # nginx's code for this; only the log ever sees it

    def __init__(self) -> None:
        super().__init__("The client closed its connection.")
