"""`/v1/completions`."""

from llm_server.config.schema import Settings
from llm_server.errors import InvalidRequest
from llm_server.events import Choice
from llm_server.generation import Generation, Json
from llm_server.routes.http.body import validated
from llm_server.routes.http.fields import Prompts, at_most, each_of
from llm_server.routes.openai.handler import OpenAIFields, OpenAIHandler
from llm_server.text.openai_options import CompletionOptionFields

_MAX_STOPS_WITH_ECHO = 4  # only the engine can enforce these, and vLLM takes no more


class CompletionFields(OpenAIFields, CompletionOptionFields):
    prompt: Prompts

    def generation(self, settings: Settings) -> Generation:
        generation = super().generation(settings)
        prompts = each_of(self.prompt)
        if not all(prompts):
            raise InvalidRequest("The field prompt is empty.", field="prompt")
        at_most(settings.max_choices, len(prompts) * self.n, "prompts (times n)", "prompt")
        if len(prompts) == 1 and isinstance(prompts[0], str):
            generation.prompt = prompts[0]
        else:
            generation.batch = prompts
        if self.echo:
            at_most(_MAX_STOPS_WITH_ECHO, len(generation.stop), "stop strings with echo", "stop")
            generation.options.echo_only = self.max_tokens == 0
        return generation


class CompletionHandler(OpenAIHandler):
    api = "openai-completions"
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"

    def parse(self, body: Json) -> Generation:
        return self.generation_of(validated(CompletionFields, body))

    def encode_choice(self, choice: Choice) -> Json:
        return {"text": choice.text}

    def encode_change(self, index: int, change: Json) -> Json:
        return {"text": change.get("content", "")}
