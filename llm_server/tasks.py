"""The tasks beside generation: texts to be embedded, and documents to be ranked."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

from llm_server.generation import Generation, Kind

Input = str | list[int]  # a text, or its token ids


@dataclass(slots=True)
class Embedding:
    kind: ClassVar[Kind] = "embedding"

    inputs: list[Input]
    model: str = ""
    trim: bool = False  # whether an input that is too long loses its end, instead of being refused
    dimensions: int | None = None
    input_type: str | None = None  # Some models embed a query differently from a passage.

    def texts(self) -> Iterator[str]:
        return map(str, self.inputs)


@dataclass(slots=True)
class Rerank:
    kind: ClassVar[Kind] = "rerank"

    inputs: list[Input]  # the documents
    model: str = ""
    trim: bool = True
    query: str = ""
    max_tokens_per_doc: int | None = None

    def texts(self) -> Iterator[str]:
        return (f"{self.query}{document}" for document in self.inputs)


Batch = Embedding | Rerank
Task = Generation | Batch


@dataclass(slots=True)
class Outputs:
    """An engine's answer to a batch: a row for each input, which is its vector or its one score."""

    rows: "list[array[float]]" = field(default_factory=list)
    tokens: int = 0  # 0 if the engine does not tell
