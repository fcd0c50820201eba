"""Callers without a key cannot take the members' room."""

import contextlib
import json
import zlib

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.clients import generate, in_parallel, wait_until
from tests.support.sharing import shared_server
from tests.support.strain import KIB, MIB, Memory, Wire

pytestmark = [pytest.mark.xdist_group("strangers"), pytest.mark.timeout(60)]

engine, server = shared_server(
    {"context": 200_000},
    auth_required=True,
    max_process_bytes=32 * MIB,
    max_connections_per_ip=200,
)


def websocket(server, ip):
    return connect(
        server.ws_url + "/v1/stream", proxy=None, additional_headers={"X-Forwarded-For": ip}
    )


def test_unfinished_frames_and_counts_leave_room_for_a_members_large_turn(server, cleanup):
    key, memory, packer = server.add_key(), Memory(server), zlib.compressobj(wbits=-15)
    packed = packer.compress(b" " * (4 * MIB)) + packer.flush(zlib.Z_SYNC_FLUSH)
    uploads = []
    for number in range(160):
        ip = f"10.1.0.{number % 8}"
        upload = cleanup.enter_context(Wire(server)).announce(250 * KIB, "/extra/tokencount", ip=ip)
        uploads.append(upload.send(b" " * (240 * KIB)))
        if number < 24:
            frame = b"\x41\xfe" + len(packed).to_bytes(2) + bytes(4) + packed
            with contextlib.suppress(OSError):
                cleanup.enter_context(websocket(server, ip)).socket.sendall(frame)
    wait_until(lambda: sum(upload.has_news for upload in uploads) > 140)

    assert generate(server, prompt="word " * 100_000, key=key).status == 200
    assert memory.growth < 64 * MIB


def test_a_strangers_counts_are_bounded_by_size_and_number(server, engine):
    def count(text, **caller):
        return server.post("/extra/tokencount", {"prompt": text}, **caller)

    refused = count("word " * 380_000, ip="10.2.0.1")
    statuses = in_parallel(
        lambda n: count(f"{n} " * 50_000, ip="10.2.0.2").status_code, range(10, 14)
    )
    later = [count(f"{n} " * 50_000, ip="10.2.0.2").status_code for n in range(20, 40)]

    assert (refused.status_code, "Send your key" in refused.text) == (413, True)
    assert (200 in statuses, later[-1]) == (True, 429)
    assert count("word " * 100_000, key=server.add_key()).ok


def test_idle_websockets_behind_a_proxy_are_bounded_by_the_forwarded_address(server, cleanup):
    memory, opened = Memory(server), []
    for _ in range(260):
        with contextlib.suppress(InvalidStatus):
            opened.append(cleanup.enter_context(websocket(server, "10.3.0.1")))

    wait_until(
        lambda: sum(it.close_code is None and it.state.name == "OPEN" for it in opened) <= 200
    )
    with websocket(server, "10.3.0.2") as other:
        other.send(json.dumps({"prompt": "Hi"}))
        assert "401" in other.recv(10)
    assert memory.growth < 64 * MIB
