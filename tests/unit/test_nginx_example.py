"""The example for nginx in config/ agrees with our defaults."""

import re

from llm_server.config.schema import Settings
from tests.support.processes import ROOT

EXAMPLE = (ROOT / "config/nginx.conf").read_text()


def test_nginx_waits_longer_than_a_request_may():
    minutes = int(re.search(r"proxy_read_timeout (\d+)m;", EXAMPLE)[1])

    assert minutes * 60 > Settings().queue_timeout + Settings().first_token_timeout
