"""The API of oobabooga's text-generation-webui as it stood in 2023."""

from itertools import takewhile
from urllib.parse import urlsplit

from llm_server.errors import BackendError
from llm_server.generation import Json
from llm_server.llm.base import EngineInfo
from llm_server.llm.prompt_only import Pieces, PromptOnlyBackend
from llm_server.sampling import INT32, Rule, Rules, usual
from llm_server.wire.failures import ConnectError

_USUAL_CONTEXT = 2048  # unless a request names another, it silently cuts every prompt to fit this

RULES: Rules = {
    **usual("temperature", "top_p", "top_k", "min_p", "top_a", "tfs", "epsilon_cutoff"),
    **usual("eta_cutoff", "repetition_penalty", "encoder_repetition_penalty"),
    **usual("no_repeat_ngram_size", "presence_penalty", "frequency_penalty", "mirostat_tau"),
    **usual("mirostat_eta", "penalty_alpha", "guidance_scale", "negative_prompt", "num_beams"),
    **usual("length_penalty", "early_stopping", "do_sample", "seed", "add_bos_token"),
    **usual("skip_special_tokens"),
    "typical_p": Rule(0.01, 1),
    "repetition_range": Rule(0, INT32, "repetition_penalty_range"),
    "mirostat": Rule(0, 2, "mirostat_mode"),
    "min_tokens": Rule(0, INT32, "min_length"),
    "ignore_eos": Rule(name="ban_eos_token"),
    "grammar": Rule(name="grammar_string"),
}


class OobaboogaBackend(PromptOnlyBackend):
    mode = "oobabooga"
    rules = RULES
    supports = PromptOnlyBackend.supports | {"grammar"}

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
            with self.transport.websocket(self._stream_url(), body) as frames:
                for frame in takewhile(lambda frame: frame["event"] != "stream_end", frames):
                    if frame["event"] == "text_stream":
                        yield frame["text"]
        except ConnectError:
            yield self._whole_reply(body)  # admins often expose only the HTTP port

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
