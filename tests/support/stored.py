"""Rows of the request log, for tests that fill a database themselves."""

import time
import uuid

from llm_server.database.tables import prompts


def make_row(**columns):
    row = dict.fromkeys(prompts.c.keys()[1:]) | {
        "request_id": uuid.uuid4().hex,
        "timestamp": time.time(),
        "ip": "192.0.2.1",
        "api": "kobold",
        "model": "test-model",
        "outcome": "served",
        "is_error": False,
        "status": 200,
        "charged": True,
        "prompt_tokens": 10,
        "response_tokens": 2,
        "waived_tokens": 0,
    }
    return row | columns
