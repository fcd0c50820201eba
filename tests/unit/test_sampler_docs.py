"""docs/samplers.md agrees with the code and the recorded clients."""

from scripts.doc_tables import sampler_table
from tests.support.processes import ROOT
from tests.support.recordings import client_requests

DOC = ROOT / "docs" / "samplers.md"


def test_the_table_in_the_docs_is_what_the_code_does():
    assert f"\n\n{sampler_table()}\n" in DOC.read_text(), "Run python -m scripts.config_reference."


def test_the_docs_name_every_field_that_a_recorded_client_sends():
    bodies = [request["body"] or {} for request in client_requests().values()]
    fields = {name for body in bodies if "temperature" in body for name in body}
    text = DOC.read_text()

    assert {name for name in fields if f"`{name}`" not in text} == {"X-API-KEY"}
