"""Times as admins type them."""

import re
from datetime import UTC, datetime, timedelta

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def moment_of(text: str) -> datetime | None:
    """Reads a span from now, such as 30d, or a date. None stands for never. Raises ValueError."""
    text = text.strip()
    if text.lower() in ("none", "never"):
        return None
    if re.fullmatch(r"\d+ ?M", text):
        raise ValueError("could be minutes or months: use s, m (minutes), h, d or w, such as 90d")
    if span := re.fullmatch(r"(\d{1,5}) ?([smhdw])", text.lower()):
        return datetime.now(UTC) + timedelta(**{_UNITS[span[2]]: int(span[1])})
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("should be a span such as 30d, or a date such as 2030-01-31") from None
