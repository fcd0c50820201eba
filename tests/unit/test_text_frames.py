import pytest
from wsproto.connection import Connection, ConnectionType
from wsproto.events import TextMessage

from llm_server.routes.v1.websocket import text_frame


@pytest.mark.parametrize("size", [2, 125, 126, 65_535, 65_536])
def test_a_frame_is_what_the_library_would_send(size):
    text = "é" + "a" * (size - 2)

    assert text_frame(text.encode()) == Connection(ConnectionType.SERVER).send(TextMessage(text))
