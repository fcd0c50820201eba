"""What the property tests share. Their examples are the same on every run."""

from hypothesis import settings
from hypothesis import strategies as st

from llm_server.config.live import LiveConfig
from llm_server.config.loading import ConfigSource
from llm_server.resources.byte_budget import ByteBudget, Reservation
from llm_server.routes.http.body import parse_held

_DEFAULTS = LiveConfig(ConfigSource())

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
cuts = st.lists(st.integers(0, 300))


def split(whole, at):
    points = sorted(point % (len(whole) + 1) for point in at)
    return [whole[start:end] for start, end in zip([0, *points], [*points, None], strict=True)]


def parsed_body(content, **options):
    """Parses as the server does with its default settings."""
    reservation = Reservation(ByteBudget(_DEFAULTS), "", "member")
    return parse_held(content, reservation, _DEFAULTS.settings, **options)
