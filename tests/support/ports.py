"""Ports that stay ours while their server is down, however many test processes run."""

import fcntl
import functools
import itertools
import os
import socket
import tempfile
import threading
from pathlib import Path

HOST = "127.0.0.1"
BLOCK_SIZE = 200
# Below the ephemeral range, so that no outgoing connection takes a port between two starts.
BLOCK_STARTS = range(20000, 32000, BLOCK_SIZE)

_choosing = threading.Lock()


def free_port():
    with _choosing:
        for port in itertools.islice(_own_ports(), BLOCK_SIZE):
            if _can_bind(port):
                return port
    raise RuntimeError("Every port of this process's block is in use.")


def is_listening(port):
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((HOST, port)) == 0


def listening_sockets(port):
    """As /proc names them. psutil would also parse the thousands of closed connections."""
    found = set()
    for table in Path("/proc/net").glob("tcp*"):
        with table.open() as lines:
            rows = map(str.split, itertools.islice(lines, 1, None))
            listening = itertools.takewhile(lambda row: row[3] == "0A", rows)  # they come first
            found |= {f"socket:[{row[9]}]" for row in listening if row[1].endswith(f":{port:04X}")}
    return found


@functools.cache
def _own_ports():
    folder = Path(tempfile.gettempdir()) / f"llm-server-test-ports-{os.getuid()}"
    folder.mkdir(exist_ok=True)
    for start in BLOCK_STARTS:
        lock = os.open(folder / str(start), os.O_CREAT | os.O_RDWR, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # held until this process ends
        except BlockingIOError:
            os.close(lock)
        else:
            return itertools.cycle(range(start, start + BLOCK_SIZE))
    raise RuntimeError("Other test processes hold every block of ports.")


def _can_bind(port):
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError:
            return False
    return True
