"""The API of oobabooga's text-generation-webui as it stood in 2023."""

import contextlib
import socket
from urllib.parse import urlsplit

import orjson
import simple_websocket
from simple_websocket.errors import SimpleWebsocketError

from llm_server import sampling
from llm_server.errors import BackendError
from llm_server.generation import Json
from llm_server.llm.base import EngineInfo
from llm_server.llm.prompt_only import Pieces, PromptOnlyBackend
from llm_server.wire.framing import MAX_RECORD_BYTES, parse

_USUAL_CONTEXT = 2048  # unless a request names another, it silently cuts every prompt to fit this


class OobaboogaBackend(PromptOnlyBackend):
    mode = "oobabooga"
    rules = sampling.OOBABOOGA

    def probe(self) -> EngineInfo:
        model = self.transport.call("/api/v1/model")["result"]
        if model in (None, "None"):
            raise BackendError("has no model loaded")
        return EngineInfo({str(model): _USUAL_CONTEXT}, slots=1)

    def tokenize(self, model: str, text: str) -> list[int]:
        answer = self.transport.call("/api/v1/token-count", {"prompt": text})
        return [0] * int(answer["results"][0]["tokens"])  # it tells the count but not the ids

    def pieces(self, body: Json, max_tokens: int) -> Pieces:
        body = body | {"max_new_tokens": max_tokens}
        if body.get("temperature") == 0:
            body |= {"do_sample": False, "temperature": 1}
        if self.settings.context_size:
            body["truncation_length"] = self.settings.context_size
        try:
            websocket = simple_websocket.Client(
                self._stream_url(), max_message_size=MAX_RECORD_BYTES
            )
        except (OSError, SimpleWebsocketError):
            yield self._whole_reply(body)  # admins often expose only the HTTP port
        else:
            yield from _stream(websocket, body)

    def _stream_url(self) -> str:
        url = urlsplit(self.settings.address)
        host = url.netloc.removesuffix("5000") + "5005" if url.port == 5000 else url.netloc
        default = f"{url.scheme.replace('http', 'ws')}://{host}{url.path}/api/v1/stream"
        return self.settings.stream_url or default

    def _whole_reply(self, body: Json) -> str:
        answer = self.transport.call("/api/v1/generate", body)
        if answer is None:  # the status line goes out before any work is done
            raise BackendError("sent an empty answer")
        return str(answer["results"][0]["text"])


def _stream(websocket: simple_websocket.Client, body: Json) -> Pieces:
    try:
        websocket.send(orjson.dumps(body).decode())
        while (frame := parse(websocket.receive()))["event"] != "stream_end":
            if frame["event"] == "text_stream":
                yield frame["text"]
    except (OSError, simple_websocket.ConnectionClosed):
        raise BackendError("broke off its answer") from None
    finally:
        with contextlib.suppress(OSError, simple_websocket.ConnectionClosed):
            websocket.close()
        with contextlib.suppress(OSError):
            websocket.sock.shutdown(socket.SHUT_RDWR)  # ends the library's reader thread
