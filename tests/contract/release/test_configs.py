"""A config that a release accepted means what it meant. Defaults are not pinned."""

import json
import os
from pathlib import Path

import pytest
from pydantic_core import to_jsonable_python

from llm_server.config.loading import ConfigSource
from tests.contract.release.pinned import VARIABLES, releases


def reading(value, like, folder):
    """`value` as JSON, cut down to the keys of `like`, since later releases add their own."""
    if isinstance(like, dict):
        get = value.get if isinstance(value, dict) else lambda name: getattr(value, name)
        return {name: reading(get(name), inner, folder) for name, inner in like.items()}
    if isinstance(like, list) and len(value) == len(like):
        return [reading(*pair, folder) for pair in zip(value, like, strict=True)]
    return os.path.relpath(value, folder) if isinstance(value, Path) else to_jsonable_python(value)


@pytest.mark.parametrize("name", ["full", "one-backend", "sample"])
@pytest.mark.parametrize("release", releases("configs"))
def test_every_config_value_reads_as_it_did(release, name, monkeypatch):
    for variable in [it for it in os.environ if it.startswith("LLM_SERVER_")]:
        monkeypatch.delenv(variable)
    for variable, value in VARIABLES.items():
        monkeypatch.setenv(variable, value)
    path = release / "configs" / f"{name}.yml"
    expected = json.loads(path.with_suffix(".json").read_bytes())

    settings = ConfigSource(path).load()

    assert reading(settings, expected, path.parent) == expected
