"""How a process shares out its file limit. The rest is for Redis, SQL, the journal and probes."""

import contextlib
import fcntl
import resource
import termios

_MAX_CLIENTS = 16_000  # docs/limits.md works out the memory that they may take.
_RESERVE = 64


def raise_limit() -> None:
    """A stream takes two descriptors, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4 * _MAX_CLIENTS
    wanted = wanted if hard == resource.RLIM_INFINITY else min(hard, wanted)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def for_clients() -> int:
    return min(_share(0.70), _MAX_CLIENTS)


def for_attempts() -> int:
    return _share(0.20)


def for_questions() -> int:
    """Returns the share for tokenizers, moderation, and each engine's idle connections."""
    return _share(0.02)


def has_unread_bytes(descriptor: int) -> bool:
    nothing = bytes(4)
    return fcntl.ioctl(descriptor, termios.FIONREAD, nothing) != nothing


def _share(part: float) -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(int(part * (limit - _RESERVE)), 1)
