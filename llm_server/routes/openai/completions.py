"""`/v1/completions`."""

from typing import Annotated

from pydantic import Field

from llm_server.config.schema import Settings
from llm_server.errors import InvalidRequest
from llm_server.events import Choice
from llm_server.generation import ECHO_ONLY, Generation, Json
from llm_server.routes.http.body import validated
from llm_server.routes.http.fields import Prompts, at_most, each_of
from llm_server.routes.openai.handler import MOST_LOGPROBS, OpenAIFields, OpenAIHandler
from llm_server.sampling import Whole

_MOST_STOPS_WITH_ECHO = 4  # only the engine can enforce these, and vLLM takes no more


class CompletionFields(OpenAIFields):
    prompt: Prompts
    logprobs: Annotated[bool, Field(strict=True)] | Whole = False
    echo: bool = False
    suffix: str = ""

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
        generation.options |= self.given("suffix")
        if self.echo:
            at_most(_MOST_STOPS_WITH_ECHO, len(generation.stop), "stop strings with echo", "stop")
            generation.options["echo"] = True
            if self.max_tokens == 0:
                generation.options[ECHO_ONLY] = True
        if self.logprobs is not False and self.logprobs >= 0:
            generation.options["logprobs"] = min(int(self.logprobs), MOST_LOGPROBS)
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
