"""What the property tests share. Their examples are the same on every run."""

from hypothesis import settings
from hypothesis import strategies as st

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
cuts = st.lists(st.integers(0, 300))


def split(whole, at):
    points = sorted(point % (len(whole) + 1) for point in at)
    return [whole[start:end] for start, end in zip([0, *points], [*points, None], strict=True)]
