"""A real llama.cpp, lent through real nginx."""

import pytest
import requests

from tests.support.clients import generate
from tests.support.lending import CONSENTING, Lender, nginx_before
from tests.support.server import Server


@pytest.fixture(scope="module")
def server():
    with Server(cluster=[], tiers=CONSENTING) as server:
        yield server.start("port")


@pytest.mark.parametrize("sub_path", [False, True])
def test_it_writes_what_it_would_if_asked_directly(server, real_llama, cleanup, tmp_path, sub_path):
    url = cleanup.enter_context(nginx_before(server, tmp_path, sub_path=sub_path))
    key = server.add_key(lender=True, models="small")
    lender = Lender(tmp_path, url, key, real_llama, "--serve-as", "small")
    cleanup.callback(lender.close)
    lender.says("Found llamacpp").says("Lending small")
    asked = {"prompt": "One, two, three,", "max_tokens": 4, "temperature": 0}

    for api, route in (("completions-stream", "completions"), ("chat-stream", "chat/completions")):
        direct = generate(real_llama, api, path=f"/v1/{route}", **asked)
        lent = generate(url, api, path=f"{'/llm' * sub_path}/v1/{route}", **asked)
        assert (lent.text, lent.complete) == (direct.text, True) and len(lent.pieces) > 1

    context = requests.get(f"{url}/api/v1/config/max_context_length", timeout=10).json()
    assert context == {"value": real_llama.context}
