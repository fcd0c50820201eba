"""docs/samplers.md agrees with the code and the recorded clients."""

import math

from llm_server.llm.detection import BACKENDS
from llm_server.sampling import INT32, Samplers
from tests.support.processes import ROOT
from tests.support.recordings import client_requests

DOC = ROOT / "docs" / "samplers.md"


def test_the_table_in_the_docs_is_what_the_code_does():
    def cell(rule):
        if rule is None:
            return "no"
        low, high = (f"{it:f}".rstrip("0").rstrip(".") for it in (rule.low, rule.high))
        if rule.low == -math.inf:
            return "yes"
        return f"{low} to {high}" if rule.high < INT32 else f"from {low}"

    lines = [f"| Field | {' | '.join(f'`{mode}`' for mode in BACKENDS)} |", "|---" * 6 + "|"]
    for name, field in Samplers.model_fields.items():
        names = field.validation_alias.choices if field.validation_alias else [name]
        sent_as = "logit_bias" if name == "custom_token_bans" else name
        cells = [cell(backend.rules.get(sent_as)) for backend in BACKENDS.values()]
        lines.append(f"| {' | '.join([', '.join(f'`{it}`' for it in names), *cells])} |")
    table = "\n".join(lines)

    assert f"\n\n{table}\n\n" in DOC.read_text(), f"The table should be:\n{table}"


def test_the_docs_name_every_field_that_a_recorded_client_sends():
    bodies = [request["body"] or {} for request in client_requests().values()]
    fields = {name for body in bodies if "temperature" in body for name in body}
    text = DOC.read_text()

    assert {name for name in fields if f"`{name}`" not in text} == {"X-API-KEY"}
