"""`${VARIABLE}` in the config file."""

import os
from pathlib import Path

import pytest

from llm_server.config.loading import ConfigSource
from llm_server.errors import SetupError


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("LLM_SERVER_")]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("UNSET", raising=False)
    for name, value in {"KEY": "0123 #${GPU}\\1", "GPU": "gpu", "NUMBER": "8001"}.items():
        monkeypatch.setenv(name, value)


def load(text):
    return ConfigSource(Path("/etc/llm/config.yml")).load(text.encode())


@pytest.mark.parametrize(
    "text",
    [
        "backend_url: http://${GPU}:${NUMBER}\napi_key: ${KEY}",
        "cluster:\n- backend_url: ${GPU}:8001\n  api_key: '${KEY}'",
        'api_key: "${KEY}"\ncluster:\n- http://${GPU}:8001/v1',
    ],
)
def test_a_variables_value_is_taken_as_it_is(text, caplog):
    (backend,) = load(text).cluster

    assert (backend.backend_url, backend.api_key) == ("http://gpu:8001", os.environ["KEY"])
    assert not caplog.text


def test_it_works_for_any_setting():
    settings = load(
        "port: ${NUMBER}\ndata_dir: /srv/${GPU}\n"
        "mysql:\n  host: ${GPU}\n  username: ${GPU}\n  password: ${KEY}\n  database: ${GPU}"
    )

    assert (settings.port, settings.data_dir) == (8001, Path("/srv/gpu"))
    assert (settings.mysql.host, settings.mysql.database) == ("gpu", "gpu")
    assert settings.mysql.password == os.environ["KEY"]


def test_one_that_is_not_set_is_a_mistake():
    with pytest.raises(SetupError, match="line 2: the variable UNSET is not set"):
        load("backend_url: gpu\napi_key: ${UNSET}")


def test_text_that_members_or_models_read_is_left_alone(caplog):
    settings = load(
        "title: ${KEY}\nnotice: ${KEY}\nopenai_org_name: ${KEY}\n"
        "models:\n  m:\n    system_prompt: ${KEY}\n    forced:\n      grammar: ${KEY}"
    )

    model = settings.models["m"]
    texts = {settings.title, settings.notice, settings.openai_org_name, model.system_prompt}
    assert texts | {model.forced.values["grammar"]} == {"${KEY}"}
    assert not caplog.text


def test_a_dollar_sign_alone_is_no_variable():
    assert load("backend_url: gpu\napi_key: a$GPU$").cluster[0].api_key == "a$GPU$"


@pytest.mark.parametrize("typed", ["/v1/chat/completions", "/v1/completions/", "/chat/completions"])
def test_a_backends_url_may_be_a_whole_endpoint(typed):
    assert load(f"backend_url: http://gpu{typed}").cluster[0].backend_url == "http://gpu"
