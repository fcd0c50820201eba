"""Whose turn it is when many compressed websockets have a costly frame at once."""

import time

import gevent
from gevent import socket

from llm_server.routes.http.client_socket import SOCKET
from llm_server.routes.v1.websocket import SafeSocket

COMPRESSED = {"HTTP_SEC_WEBSOCKET_EXTENSIONS": "permessage-deflate"}
FLOOD = 20


def connect(cleanup, headers):
    client, server = map(cleanup.enter_context, socket.socketpair())
    return client, SafeSocket({SOCKET: server, "SERVER_PROTOCOL": "HTTP/1.1"} | headers, 20)


def test_a_tunnel_is_read_between_the_frames_of_a_flood(cleanup):
    lender, tunnel = connect(cleanup, {})
    order = []

    def inflate(client, websocket):
        client.sendall(b"frame")
        websocket.recv(100)
        time.sleep(0.003)  # blocks the whole process, as inflating does
        order.append("frame")
        lender.sendall(b"t")
        websocket.close()

    def read_tokens():
        for _ in range(FLOOD):
            order.extend(["token"] * len(tunnel.recv(100)))
            if order.count("token") == FLOOD:
                return

    flood = [gevent.spawn(inflate, *connect(cleanup, COMPRESSED)) for _ in range(FLOOD)]
    gevent.joinall([gevent.spawn(read_tokens), *flood], raise_error=True)

    assert order[: order.index("token")].count("frame") < FLOOD / 2
