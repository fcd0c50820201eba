"""One line in a table is all that a new engine needs, and the master may read that table."""

import subprocess
import sys

from llm_server.config.schema import BackendSettings
from llm_server.llm.detection import BACKENDS, connect
from llm_server.llm.openai import OpenAIBackend
from llm_server.wire.transport import Transport
from scripts.doc_tables import sampler_table
from tests.support.processes import ROOT


class Novel(OpenAIBackend):
    mode = "novel"

    def recognises(self, listed):
        return bool(listed) and listed[0]["id"] == "novel-model"


def test_a_new_engine_is_detected_configurable_and_documented(monkeypatch, make_engine):
    monkeypatch.setitem(BACKENDS, "novel", Novel)
    settings = BackendSettings(backend_url=make_engine("hosted", model="novel-model").url)

    assert isinstance(connect(settings, Transport(settings, 5)), Novel)
    assert BackendSettings(backend_url=settings.backend_url, mode="Novel").mode == "novel"
    assert "| `novel` |" in sampler_table()


def test_the_master_imports_nothing_that_must_wait_for_gevents_patches():
    check = "import sys, llm_server.cli; print({'requests', 'urllib3', 'redis'} & set(sys.modules))"

    assert subprocess.check_output([sys.executable, "-c", check], cwd=ROOT, text=True) == "set()\n"
