"""Ends a text at its first stop string, however the text is cut into tokens."""

from bisect import bisect_left


class StopFilter:
    """Lets text through as soon as it cannot be the start of a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.stops = stops
        self._stops = tuple(sorted(stops))
        self._initials = frozenset(stop[0] for stop in stops)
        self._longest = max(map(len, stops))
        self.held = ""
        self.stopped = False
        self.matched: str | None = None

    def feed(self, text: str) -> str:
        if self.stopped:
            return ""
        if not self.held and self._initials.isdisjoint(text):
            return text
        return self._scan(self.held + text, more_to_come=True)

    def flush(self) -> str:
        return self._scan(self.held, more_to_come=False)

    def _scan(self, text: str, more_to_come: bool) -> str:
        self.held = ""
        for at, character in enumerate(text):
            if character not in self._initials:
                continue
            if text.startswith(self._stops, at):
                self.stopped = True
                self.matched = next(stop for stop in self._stops if text.startswith(stop, at))
                return text[:at]
            if more_to_come and len(text) - at < self._longest and self._begins_one(text[at:]):
                self.held = text[at:]
                return text[:at]
        return text

    def _begins_one(self, text: str) -> bool:
        at = bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)
