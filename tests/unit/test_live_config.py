"""Reading the config file again after an edit."""

import logging

import pytest

from llm_server.config import loading
from llm_server.config.live import LiveConfig
from llm_server.config.loading import ConfigSource

ORIGINAL = "auth_required: true\nbackend_url: gpu\n"


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "config.yml"
    path.write_text(ORIGINAL)
    return path


@pytest.fixture
def live(file, caplog):
    caplog.set_level(logging.INFO)
    return LiveConfig(ConfigSource(file))


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ("backend_url: [gpu", "not valid YAML"),
        ("backend_url: gpu\nauth_required: tr", "line 2: auth_required"),
        ("auth_required: true\n", "half saved"),
        ("", "is empty"),
        ("\0" * 50, "not UTF-8"),
        (None, "Cannot read"),
    ],
)
def test_a_broken_file_keeps_the_old_config_and_says_why_once(live, file, caplog, content, why):
    before = live.settings
    file.unlink() if content is None else file.write_text(content)

    assert [live.refresh(settle=0) for _ in range(2)] == [False, False]

    assert live.settings is before
    (message,) = caplog.messages
    assert why in message
    file.write_text(f"{ORIGINAL}title: mended")
    assert live.refresh(settle=0)
    assert live.settings.title == "mended"


def test_a_file_that_has_only_just_changed_is_not_yet_believed(live, file):
    file.write_text("backend_url: gpu\n")

    assert not live.refresh(settle=60)
    assert live.settings.auth_required


def test_a_key_that_needs_a_restart_says_so_and_the_rest_applies(live, file, caplog):
    file.write_text(f"{ORIGINAL}port: 6000\ntitle: new")

    live.refresh(settle=0)

    assert (live.settings.port, live.settings.title) == (5000, "new")
    assert "The change to port needs a restart." in caplog.messages


def test_the_default_file_applies_even_if_it_is_made_after_the_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LLM_SERVER_CONFIG", raising=False)
    monkeypatch.setattr(loading, "_CHECKOUT", tmp_path)
    config = LiveConfig(loading.ConfigSource.find())
    (tmp_path / "config").mkdir()

    (tmp_path / "config/config.yml").write_text("auth_required: true")

    assert config.refresh(settle=0)
    assert config.settings.auth_required
