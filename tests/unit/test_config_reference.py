"""The sample config and the reference say what the schema says."""

import re

import pytest

from llm_server.config.loading import ConfigSource
from llm_server.config.schema import Settings
from scripts.config_reference import ROOT, wanted_files

SAMPLE = ROOT / "config/config.sample.yml"


def test_the_sample_and_the_reference_are_up_to_date():
    for path, text in wanted_files().items():
        assert path.read_text(encoding="utf-8") == text, "Run python -m scripts.config_reference."


def test_the_sample_is_valid_as_it_is_and_with_every_key_switched_on():
    switched_on = re.sub(rb"(?m)^#(?=\w|- |  )", b"", SAMPLE.read_bytes())

    assert ConfigSource(SAMPLE).load().model_dump() == Settings().model_dump()
    assert ConfigSource(SAMPLE).load(switched_on).model_fields_set == set(Settings.model_fields)


@pytest.mark.parametrize(
    "page", ["capacity", "configuration", "database", "deploying", "engines", "keys", "scheduling"]
)
def test_the_examples_in_the_manual_are_valid(page, monkeypatch):
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    examples = re.findall(r"(?ms)^```yaml\n(.*?)^```", text)

    for name in re.findall(r"\${(\w+)}", text):
        monkeypatch.setenv(name, "value")

    assert examples
    for example in examples:
        assert ConfigSource(SAMPLE).load(example.encode()) != Settings()
