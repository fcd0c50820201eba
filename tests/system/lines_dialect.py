"""An API written as docs/architecture.md describes. It streams NDJSON."""

import orjson
from flask import Blueprint

from llm_server.events import Failed, Finished, PartDelta
from llm_server.routes.description import JSON, Connection, Dialect, generating
from llm_server.routes.dialects import DIALECTS
from llm_server.routes.http.body import validated
from llm_server.routes.http.context import error_response
from llm_server.routes.http.fields import GenerationFields
from llm_server.routes.request_handler import RequestHandler
from llm_server.runtime.hosted import hosted_app


class LineFields(GenerationFields):
    prompt: str
    stream: bool = False


class LineHandler(RequestHandler):
    api = "lines"
    stream_type = "application/x-ndjson"
    heartbeat = 0.2

    def parse(self, body):
        fields = validated(LineFields, body)
        self.streaming = fields.stream
        generation = fields.generation(self.settings)
        generation.prompt = fields.prompt
        return generation

    def encode_reply(self, result):
        return {"text": result.choices[0].text, "stopped_at": result.choices[0].stop_string}

    def encode(self, event):
        match event:
            case PartDelta(text=text):
                return line(text=text)
            case Finished(usage=usage):
                return line(tokens=usage.output)
            case Failed(error):
                return line(problem=str(error))
        return b""

    def encode_keep_alive(self, event):
        return line(alive=True)

    def render_error(self, error):
        return error_response(error, {"problem": str(error)})


def line(**fields):
    return orjson.dumps(fields) + b"\n"


blueprint = Blueprint("lines", __name__)


@blueprint.post("/lines")
def lines():
    """Continue a prompt, in lines."""
    return LineHandler().handle()


DIALECT = Dialect(
    blueprint,
    {"lines": generating({JSON: dict}, LineFields, {"prompt": "Hi"})},
    (Connection("Line reader", "Its only field", "/lines"),),
)
app = hosted_app([*DIALECTS, DIALECT])
