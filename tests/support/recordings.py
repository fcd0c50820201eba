"""Reads what real clients sent and real engines answered."""

import json
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / "recordings"
ENGINE_FOLDERS = {
    "vllm": "vllm-0.32.0",
    "llamacpp": "llama.cpp-9222",
    "openai": "transformers-5.27.1",
}


def client_requests():
    """Every recorded request by name. They use the model `test-model` and the key `test-key`."""
    return {path.stem: _load(path) for path in sorted((FOLDER / "clients").glob("*.json"))}


def dialect_requests():
    """The same for the Anthropic, Responses and Ollama APIs, embeddings and rerank."""
    return {request["name"]: request for request in _load(FOLDER / "dialect-requests.json")}


def engine_exchanges(flavour, topic):
    """The cases of one file by name, each with its `request`, `status`, `headers` and `body`."""
    return _load(FOLDER / "engines" / ENGINE_FOLDERS[flavour] / f"{topic}.json")


def _load(path):
    return json.loads(path.read_text(encoding="utf-8"), object_hook=_expand_repeat)


def _expand_repeat(value):
    return value["$repeat"] * value["times"] if "$repeat" in value else value
