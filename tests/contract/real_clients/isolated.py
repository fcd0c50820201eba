"""Runs a command in a network namespace that has only loopback, and one port of ours on that.

Usage: isolated.py PORT COMMAND...
"""

import contextlib
import fcntl
import socket
import struct
import subprocess
import sys
import threading

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def inside(channel, port, command):
    """Listens on the port in the new namespace, and hands that socket out of it."""
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    with socket.create_server(("127.0.0.1", port)) as listener:
        socket.send_fds(channel, [b"."], [listener.fileno()])
    return subprocess.run(command).returncode


def outside(port, command):
    ours, theirs = socket.socketpair()
    again = [sys.executable, __file__, f"--inside={theirs.fileno()}", str(port), *command]
    child = subprocess.Popen(["unshare", "-cn", "--keep-caps", *again], pass_fds=[theirs.fileno()])
    theirs.close()
    listener = socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])
    threading.Thread(target=forward, args=(listener, port), daemon=True).start()
    return child.wait()


def forward(listener, port):
    while True:
        ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for pair in (ends, ends[::-1]):
            threading.Thread(target=copy, args=pair, daemon=True).start()


def copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    first, *rest = sys.argv[1:]
    if first.startswith("--inside="):
        sys.exit(inside(socket.socket(fileno=int(first[9:])), int(rest[0]), rest[1:]))
    sys.exit(outside(int(first), rest))
