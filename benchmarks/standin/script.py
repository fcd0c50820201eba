"""What the engine will say, as a pure function of a tag at the end of the prompt.

The tag travels through any gateway untouched, so the load generator can predict each reply and a
second engine can continue it from the text so far.
"""

import random
import re
from dataclasses import dataclass

MODEL = "org/model"
TOKEN_CHARS = 5  # a fixed width turns a length of text into a count of tokens
TOKENS_BEFORE_HOLD = 4
AGENT_TOKENS = 20  # of the text in a reply that calls a tool
# "\nThen" begins the benchmarks' stop strings, so a stop filter has to hold text back at times.
WORDS = (
    " amid", " barn", " café", " dusk", " echo", " fern", " glow", " hush", " iris", " jade",
    " kiln", " loom", " moss", " nook", " opal", " pine", " quay", " reed", " silt", " tide",
    " urns", " vale", " wren", " yarn", " zinc", ' "oh"', " ebb,", " end.", " über", "\nThen",
)  # fmt: skip

_CYCLE_TOKENS = 8191
_CYCLE = "".join(random.Random(0).choices(WORDS, k=_CYCLE_TOKENS))
_TAG = re.compile(r"\[\[job (\d+) pace (\d+) hold ([01])( calls)?\]\]")


@dataclass(frozen=True)
class Script:
    job: int
    pace_ms: int = 0
    hold: bool = False  # pause after the first tokens, until POST /release
    calls: bool = False

    def tag(self) -> str:
        return f"[[job {self.job} pace {self.pace_ms} hold {self.hold:d}{' calls' * self.calls}]]"

    @property
    def arguments(self) -> str:
        return f'{{"path":"job-{self.job}"}}'

    def text(self, tokens: int, already_said: int = 0) -> str:
        """The next `tokens` tokens after `already_said` characters."""
        first = self.job * 7919 * TOKEN_CHARS
        # The server drops the line breaks between reasoning and the answer.
        while self.calls and _CYCLE[first % len(_CYCLE)] == "\n":
            first += TOKEN_CHARS
        start = (first + already_said) % len(_CYCLE)
        length = tokens * TOKEN_CHARS
        text = _CYCLE[start : start + length]
        while len(text) < length:
            text += _CYCLE[: length - len(text)]
        return text


def find_script(prompt: str) -> tuple[Script, str]:
    """The prompt's script and the text after its tag. An untagged prompt gets job 0."""
    match = _TAG.match(prompt, max(prompt.rfind("[[job "), 0))
    if match is None:
        return Script(0), ""
    return Script(int(match[1]), int(match[2]), match[3] == "1", bool(match[4])), prompt[
        match.end() :
    ]
