"""A real llama.cpp, lent through real nginx."""

import psutil
import pytest
import requests

from tests.support.clients import generate
from tests.support.lending import CONSENTING, Lender, nginx_before
from tests.support.real_engines import START_SECONDS, RealEngine
from tests.support.server import Server
from tests.support.waiting import wait_until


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


@pytest.mark.more_engines
@pytest.mark.timeout(START_SECONDS + 600)
@pytest.mark.parametrize(
    ("setup", "verdict"),
    [("llamacpp-quantised", "passed"), ("ollama", "passed"), ("llamacpp-other", "failed")],
)
def test_a_check_tells_another_build_of_our_model_from_another_model(
    real_llama, make_server, cleanup, tmp_path, setup, verdict
):
    cleanup.callback((engine := RealEngine(setup, tmp_path)).kill)
    server = make_server(real_llama)
    flags = ("--model", engine.model, "--serve-as", real_llama.model)

    lender = Lender(tmp_path, server, server.add_key(lender=True), engine.start(), *flags)
    cleanup.callback(lender.close)

    server.wait_for_log(" a check", 500)
    assert f"has {verdict} a check" in server.log()


@pytest.mark.more_engines
@pytest.mark.parametrize("name", ["real_ollama", "real_llama_router"])
def test_a_pause_unloads_the_model(request, server, cleanup, tmp_path, name):
    engine = request.getfixturevalue(name)
    assert (
        generate(
            engine, "completions", path="/v1/completions", model=engine.model, max_tokens=1
        ).status
        == 200
    )
    key, flags = server.add_key(trusted=True), ("--pause-while", psutil.Process().name())

    cleanup.callback((lender := Lender(tmp_path, server, key, engine, *flags)).close)

    lender.says("memory is free")
    path, idle = ("/api/ps", "size_vram") if name == "real_ollama" else ("/models", '"loaded"')
    wait_until(
        lambda: idle not in requests.get(engine.url + path, timeout=5).text, 20, interval=0.2
    )
