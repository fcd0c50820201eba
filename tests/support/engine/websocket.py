"""The server's side of a websocket, with the same sending methods as an HTTP connection."""

import base64
import hashlib
import itertools
import struct

from tests.support.engine.wire import CallerLeft, HangUp

HANDSHAKE_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
TEXT, CLOSE, PING, PONG = 0x1, 0x8, 0x9, 0xA
FINAL = 0x80


class WebSocket:
    def __init__(self, connection):
        self._connection = connection
        key = connection.request.headers["sec-websocket-key"] + HANDSHAKE_GUID
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        headers = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Accept": accept}
        connection.write(connection.head(101, headers))

    def receive(self):
        message = b""
        while True:
            is_final, opcode, payload = self._read_frame()
            if opcode == CLOSE:
                self._send(CLOSE, payload[:2])
                raise CallerLeft
            if opcode == PING:
                self._send(PONG, payload)
            elif opcode != PONG:
                message += payload
                if is_final:
                    return message

    def caller_left(self):
        return self._connection.peek() in (b"", bytes([FINAL | CLOSE]))

    def send_chunk(self, data):
        self._send(TEXT, data)

    def end_stream(self):
        self._send(CLOSE, struct.pack("!H", 1000))
        raise HangUp

    def respond(self, status, body, headers=None):
        """It is too late for a status; a handler that fails closes with 1011."""
        self._send(CLOSE, struct.pack("!H", 1011))
        raise HangUp

    def reset(self):
        self._connection.reset()

    def _read_frame(self):
        read = self._connection.read
        first, second = read(2)
        size = second & 0x7F
        if size >= 126:
            size = int.from_bytes(read(2 if size == 126 else 8))
        mask = itertools.cycle(read(4))
        return first & FINAL, first & 0x0F, bytes(byte ^ next(mask) for byte in read(size))

    def _send(self, opcode, payload):
        size = len(payload)
        if size < 126:
            head = struct.pack("!BB", FINAL | opcode, size)
        elif size < 2**16:
            head = struct.pack("!BBH", FINAL | opcode, 126, size)
        else:
            head = struct.pack("!BBQ", FINAL | opcode, 127, size)
        self._connection.write(head + payload)
