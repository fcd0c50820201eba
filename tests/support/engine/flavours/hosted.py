"""A hosted API in OpenAI's manner, with the oddities that various providers have."""

from dataclasses import dataclass, field

from tests.support.engine import tokenizer
from tests.support.engine.flavours.plain import Plain, asked_tokens


class Hosted(Plain):
    @dataclass
    class Quirks:
        base_path: str = "/v1"
        query: str = ""  # that every request must carry, such as "api-version=1"
        model_list: str = "object"  # or "array", or "absent"
        more_models: int = 0  # listed after its own, as "vendor/model-0" and so on
        has_health: bool = False
        has_completions: bool = True
        refused_fields: list = field(default_factory=list)
        needs_user_agent: bool = False

        def entry(self, url):
            query = f"?{self.query}" if self.query else ""
            return {"backend_url": url + self.base_path + query, "mode": "openai"}

    def entry(self):
        return self.engine.quirks.entry(self.engine.url)

    def path_of(self, request):
        """The path as it would be under /v1, or None where this provider has nothing."""
        quirks = self.engine.quirks
        if request.route.startswith("/stand-in/"):
            return request.route
        if request.route == "/health":
            return request.route if quirks.has_health else None
        base = quirks.base_path.rstrip("/")
        if not request.route.startswith(f"{base}/") or quirks.query not in request.path:
            return None
        path = "/v1" + request.route.removeprefix(base)
        lacks = {
            "/v1/models": quirks.model_list == "absent",
            "/v1/completions": not quirks.has_completions,
        }
        return None if lacks.get(path) else path

    def check_access(self, request):
        super().check_access(request)
        if self.engine.quirks.needs_user_agent and not request.headers.get("user-agent"):
            raise self.refusal(403, "Requests must name their client.")
        if not self.has_key(request):
            raise self.refusal(401, "Incorrect API key provided.", code="invalid_api_key")

    def no_route(self, request, connection):
        raise self.refusal(404, f"Invalid URL ({request.method} {request.route})")

    def error_body(self, status, message, param=None, code=None):
        kind = "invalid_request_error" if status < 500 else "server_error"
        return {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def models(self):
        listed = [{"id": name, "object": "model", "owned_by": "system"} for name in self._names()]
        is_bare = self.engine.quirks.model_list == "array"
        return listed if is_bare else {"object": "list", "data": listed}

    def model_of(self, generation):
        return generation.body["model"]

    def parse(self, request):
        body = self.read(request)
        if (model := body.get("model")) not in self._names():
            raise self.refusal(404, f"The model `{model}` does not exist.", code="model_not_found")
        for name in self.engine.quirks.refused_fields:
            if name in body:
                message = f"Unsupported parameter: '{name}' is not supported with this model."
                if name == "max_tokens":
                    message += " Use 'max_completion_tokens' instead."
                raise self.refusal(400, message, param=name, code="unsupported_parameter")
        prompt = self.prompt_of(request, body)
        room = self.engine.context - tokenizer.count(prompt)
        if room <= 0:
            message = f"This model's maximum context length is {self.engine.context} tokens."
            raise self.refusal(400, message, param="messages", code="context_length_exceeded")
        return self.job(body, prompt, min(asked_tokens(body) or room, room), body.get("n", 1))

    def _names(self):
        others = (f"vendor/model-{number}" for number in range(self.engine.quirks.more_models))
        return [self.engine.model, *others]
