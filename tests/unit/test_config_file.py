"""Reading the config: each mistake with its line, files as people save them, the environment."""

import os
from pathlib import Path
from typing import get_args

import pytest
import yaml

from llm_server.cli import main
from llm_server.config.loading import ConfigSource
from llm_server.config.schema import MySQLSettings, Settings
from llm_server.errors import SetupError

TYPICAL = """\
# Our server
cluster:
  - backend_url: http://gpu:8000
    concurrent_gens: 4
    api_key: 0123
auth_required: true
title: Café
models:
  org/model:
    aliases: [no, 1.10]
    system_prompt: |
      Be kind.
      Be brief.
"""


@pytest.fixture(autouse=True)
def no_outer_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("LLM_SERVER_")]:
        monkeypatch.delenv(name)


def load(content, **flags):
    content = content.encode() if isinstance(content, str) else content
    return ConfigSource(Path("/etc/llm/config.yml"), flags).load(content)


def mistakes(content):
    with pytest.raises(SetupError) as raised:
        load(content)
    return str(raised.value).replace("/etc/llm/config.yml, ", "").splitlines()


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("auth_requierd: true", 1, "did you mean auth_required?"),
        ("Auth-Required: true", 1, "did you mean auth_required?"),
        ("cluster:\n- backend_url: a\n  concurent_gens: 2", 3, "did you mean concurrent_gens?"),
        ("mysql:\n  username: a\n  database: b\n  pasword: c", 4, "did you mean password?"),
        ("models:\n  m:\n    alias: [a]", 3, "did you mean aliases?"),
        ("models:\n  m:\n    forced:\n      temprature: 1", 4, "did you mean temperature?"),
        ("cluster:\n- backend_url: a\n  auth_required: true", 3, "auth_required: unknown key"),
        ("port: 1\nhost: a\nport: 2", 3, "duplicate key port"),
        ("cluster:\n- backend_url: a\n  backend_url: b", 3, "duplicate key backend_url"),
        ("port: five", 1, "port: should be a valid integer"),
        ("port: 70000", 1, "65535"),
        ("auth_required: maybe", 1, "auth_required: should be a valid boolean"),
        ("queue_timeout: 5m", 1, "queue_timeout: should be a valid number"),
        ("backend_url: a\nconcurrent_gens: 0", 2, "concurrent_gens: should be greater"),
        ("concurrent_gens: many", 1, "concurrent_gens: should be a valid integer"),
        ("max_request_bytes: 0", 1, "greater than 0"),
        ("backend_url: a\nmode: tgi", 2, "'llamacpp'"),
        ("backend_url: ftp://a", 1, "starts with http://"),
        ("mysql: {username: a, password: !abc, database: b}", 1, "in quotes"),
        ("cluster:\n- {backend_url: a, api_key: &abc}", 2, "in quotes"),
        ("backend_url: http://127.0.0..1", 1, "should be a URL"),
        ("backend_url: a\ncluster: [b]", 1, "cannot stand beside cluster"),
        ("cluster: [a, 'http://A:80/v1/']", 1, "listed twice"),
        ("cluster:\n- name: a", 2, "backend_url: is required"),
        ("blocked_addresses:\n- 192.0.2.1\n- 192.0.2.*", 3, "IPv4 or IPv6"),
        ("mysql:\n\tusername: a", 2, "a tab"),
        ("port:\xa05000\nhost: a", 1, "no-break space"),
        ("cluster:\n- name:\xa0a\n  backend_url: b", 2, "no-break space"),
        ("title: “Ours”", 1, "curly quotes"),
        ("title: 'unfinished\nport: 1", 1, "not valid YAML"),
        ("port:5000", 1, "key: value"),
        ("port: 1\n---\nport: 2", 2, "second document"),
        ("```yaml\nport: 1\n```", 1, "```"),
        # YAML, or a lenient parser, would quietly make something else of each of these.
        ("openai_api_key: !secret", 1, "in quotes"),
        ("openai_api_key: &secret", 1, "in quotes"),
        ("openai_api_key: #secret", 1, "in quotes"),
        ("openai_api_key: !secret words", 1, "in quotes"),
        ("max_queue_length: 10.000", 1, "max_queue_length: should be"),
        ("max_new_tokens: 8.000", 1, "max_new_tokens: should be"),
        ("max_journal_bytes: 1,5GB", 1, "max_journal_bytes: should be"),
        ("max_request_bytes: 32,000,000", 1, "max_request_bytes: should be"),
        ("models:\n  m:\n    forced:\n      temperature: 0,7", 4, "should be a number"),
        ("models:\n  m:\n    forced: {temperature: 0,7}", 3, "not 0,7"),
        ("backend_url: http://a,http://b", 1, "backend_url: should be"),
    ],
)
def test_a_mistake_is_named_with_its_line(text, line, words):
    (mistake,) = mistakes(f"# one\n# two\n{text}\n")

    assert mistake.startswith(f"line {line + 2}: ")
    assert words in mistake


def test_check_and_serve_name_every_mistake_and_quote_no_secret(tmp_path):
    path = tmp_path / "config.yml"
    path.write_text("prot: 1\nopenai_api_key: sécret\nredis_url: redis://me:secret/1@host\n")

    for command in (["config", "check"], ["serve"]):
        with pytest.raises(SystemExit) as end:
            main([*command, "--config", str(path)])
        places = sorted(line.split(": ")[0] for line in end.value.code.splitlines())
        assert places == [f"{path}, line {number}" for number in (1, 2, 3)]
        assert "cret" not in end.value.code


def test_check_shows_how_the_file_was_read_without_secrets(tmp_path, capsys):
    path = tmp_path / "config.yml"
    path.write_text("backend_url: me:secret@GPU/v1\napi_key: secret\nauth_required: on")

    with pytest.raises(SystemExit) as end:
        main(["config", "check", "--show", "--config", str(path)])

    shown = yaml.safe_load(capsys.readouterr().out.removesuffix(f"{path} is valid.\n"))
    backend = {"backend_url": "http://...@gpu", "api_key": "(6 characters)"}
    assert (end.value.code, shown) == (0, {"cluster": [backend], "auth_required": True})


FORMS = {
    "plain": TYPICAL,
    "bom": TYPICAL.encode("utf-8-sig"),
    "crlf": TYPICAL.replace("\n", "\r\n"),
    "cr": TYPICAL.replace("\n", "\r"),
    "utf-16": TYPICAL.replace("\n", "\r\n").encode("utf-16"),
    "document markers": f"---\n{TYPICAL}...\n",
    "all indented": "".join(f"  {line}\n" for line in TYPICAL.splitlines()),
    "tab after a colon": TYPICAL.replace("required: ", "required:\t"),
    "trailing blanks": TYPICAL.replace("0123\n", "0123 \xa0\n").replace("true\n", "true\t\n"),
    "comments": TYPICAL.replace("0123\n", "0123 # secret\n"),
    "quotes": TYPICAL.replace(": 4", ': "4"').replace("true", "'true'").replace("0123", "'0123'"),
    "yes": TYPICAL.replace("true", "Yes"),
    "tags": TYPICAL.replace("0123", "!!str 0123"),
    "empty keys": f"{TYPICAL}mysql:\nblocked_addresses: # none yet\nworkers: ~\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_file_means_the_same(form):
    settings = load(FORMS[form])

    (backend,), model = settings.cluster, settings.models["org/model"]
    assert (backend.api_key, backend.concurrent_gens) == ("0123", 4)
    assert (settings.auth_required, settings.title) == (True, "Café")
    assert (model.aliases, model.system_prompt) == (("no", "1.10"), "Be kind.\nBe brief.\n")


@pytest.mark.parametrize("encoding", ["cp1252", "cp1250", "utf-16-be"])
def test_an_encoding_that_could_only_be_guessed_is_refused(encoding):
    with pytest.raises(SetupError, match="save it as UTF-8"):
        load(TYPICAL.encode(encoding))


@pytest.mark.parametrize("secret", ["0123", "0x1F", "1e5", "1_000", "12:30", "no", "a#b", "1.50"])
def test_a_secret_without_quotes_is_kept_as_typed(secret):
    assert (
        load(f"mysql:\n  username: a\n  database: b\n  password: {secret}").mysql.password == secret
    )


@pytest.mark.parametrize("word", ["no", "No", "NO", "off", "false", "False", "0"])
def test_no_is_false(word):
    assert load(f"log_prompts: {word}").log_prompts is False


@pytest.mark.parametrize("url", ["gpu", "http://gpu/", "http://gpu/v1", "HTTP://GPU:80/v1/"])
def test_a_backend_has_one_spelling(url):
    assert load(f"backend_url: {url}").cluster[0].backend_url == "http://gpu"


@pytest.mark.parametrize(
    "text",
    [
        "concurrent_gens: 2\ncluster: [a, b]",
        "concurrent_gens: 2\ncluster: http://a, http://b",
        "cluster:\n- &first {backend_url: a, concurrent_gens: 2}\n- <<: *first\n  backend_url: b",
    ],
)
def test_backends_can_share_settings(text):
    found = [(backend.backend_url, backend.concurrent_gens) for backend in load(text).cluster]

    assert found == [("http://a", 2), ("http://b", 2)]


def test_relative_paths_start_at_the_file_or_where_the_variable_was_set(monkeypatch):
    monkeypatch.setenv("LLM_SERVER_DATABASE_PATH", "here.db")

    settings = load("data_dir: ../data")

    assert (settings.data_dir, settings.database_path) == (
        Path("/etc/data"),
        Path.cwd() / "here.db",
    )


def another_value(key):
    """Valid, and not the default."""
    info = Settings.model_fields[key]
    special = {"trusted_proxies": ["::2"], "data_dir": "/data", "database_path": "/data/a.db"}
    if value := special.get(key) or info.json_schema_extra["example"]:
        return value
    if isinstance(info.default, bool):
        return not info.default
    if isinstance(info.default, int) or key.endswith("_bytes"):
        return 17
    choices = [it for it in get_args(info.annotation) if it != info.default]
    return choices[0] if choices else f"{info.default}2"


@pytest.mark.parametrize("key", Settings.model_fields)
def test_every_key_can_come_from_the_environment(monkeypatch, key):
    text = yaml.safe_dump(another_value(key), default_flow_style=True).removesuffix("...\n").strip()
    if key == "sign_in":
        monkeypatch.setenv("LLM_SERVER_TIERS", "{member: {}, patron: {}}")
    default, from_file = getattr(load(""), key), getattr(load(f"{key}: {text}"), key)

    monkeypatch.setenv(f"LLM_SERVER_{key.upper()}", text)

    assert getattr(load(""), key) == from_file != default


def test_every_key_under_mysql_can_come_from_the_environment(monkeypatch):
    values = {"host": "db", "port": 7, "username": "007", "password": "[a: #b]", "database": "no"}
    values |= {"tls": "verified", "tls_ca": Path("/ca.pem")}
    for key in MySQLSettings.model_fields:
        monkeypatch.setenv(f"LLM_SERVER_MYSQL_{key.upper()}", str(values[key]))

    assert load("mysql: {password: overruled}").mysql.model_dump() == values


def test_flags_beat_the_environment_which_beats_the_file(monkeypatch):
    for name, text in {"PORT": "2", "HOST": "env", "BACKEND_URL": "env", "TITLE": ""}.items():
        monkeypatch.setenv(f"LLM_SERVER_{name}", text)

    settings = load("port: 1\nhost: file\ntitle: file\ncluster: [file]", port=3)

    assert (settings.port, settings.host, settings.title) == (3, "env", "file")
    assert [backend.backend_url for backend in settings.cluster] == ["http://env"]


def test_text_in_the_environment_is_never_read_as_yaml(monkeypatch):
    monkeypatch.setenv("LLM_SERVER_OPENAI_ORG_NAME", "[Ours]")

    assert load("").openai_org_name == "[Ours]"


def test_a_mistake_in_the_environment_names_its_variable(monkeypatch):
    monkeypatch.setenv("LLM_SERVER_AUTH_REQUIERD", "true")
    monkeypatch.setenv("LLM_SERVER_PORT", "five")

    misspelt, wrong = mistakes("port: 1")

    assert "did you mean LLM_SERVER_AUTH_REQUIRED?" in misspelt
    assert wrong.startswith("LLM_SERVER_PORT: ")


@pytest.mark.parametrize("content", ["", "port: 1"])
def test_half_a_section_in_the_environment_names_its_variable(monkeypatch, content):
    monkeypatch.setenv("LLM_SERVER_MYSQL_PASSWORD", "secret")

    assert mistakes(content) == [
        f"LLM_SERVER_MYSQL_PASSWORD: mysql.{key} is required too; "
        f"set LLM_SERVER_MYSQL_{key.upper()}, or put it in the file"
        for key in ("username", "database")
    ]
    assert mistakes("port: 1\nmysql: {username: a}") == ["line 2: mysql.database: is required"]


@pytest.mark.parametrize("content", ["", "backend_url: a", "cluster: [a, b]"])
def test_a_variable_that_needs_another_setting_is_named(monkeypatch, content):
    monkeypatch.setenv("LLM_SERVER_OVERFLOW_DAILY_TOKENS", "3")

    (mistake,) = mistakes(content)

    assert mistake.startswith("LLM_SERVER_OVERFLOW_DAILY_TOKENS: ")


def test_a_tier_stays_when_its_last_limit_is_commented_out():
    assert list(load("tiers:\n  friend:\n    # daily_tokens: 5").tiers) == ["friend"]
