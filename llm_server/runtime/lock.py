"""The file by which a server owns its data_dir, and by which commands find that server."""

import fcntl
import os
import time
from pathlib import Path

from llm_server.errors import SetupError

_PREDECESSOR_SECONDS = 2  # the workers of a server that was just killed take a moment to die


def lock_data_dir(folder: Path) -> int | None:
    try:
        (folder / "journal").mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(folder / "lock", os.O_CREAT | os.O_WRONLY, 0o600)
    except OSError as error:
        raise SetupError(f"Cannot write to the data_dir {folder}: {error.strerror}.") from None
    deadline = time.monotonic() + _PREDECESSOR_SECONDS
    while not _try_lock(lock, fcntl.LOCK_EX):
        if time.monotonic() > deadline:
            os.close(lock)
            return None
        time.sleep(0.05)
    os.ftruncate(lock, 0)
    return lock


def publish_pid(folder: Path) -> None:
    """Call this only once the server can take a signal."""
    (folder / "lock").write_text(str(os.getpid()), encoding="ascii")


def running_server(folder: Path) -> bool:
    try:
        with (folder / "lock").open("rb") as lock:
            return not _try_lock(lock.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False
    except OSError:  # it is another user's, so there is no telling
        return True


def published_pid(folder: Path) -> int | None:
    try:
        text = (folder / "lock").read_text(encoding="ascii")
    except OSError as error:
        raise SetupError(f"Cannot read the data_dir {folder}: {error.strerror}.") from None
    return int(text) if text.isdecimal() else None


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
