"""When a lender wants its GPU for itself: outside some hours, and while some programs run."""

import re
import time
from collections.abc import Iterable
from pathlib import PureWindowsPath

from llm_server.errors import SetupError
from llm_server.lending.protocol import Pause

_DAY = 24 * 60
_TIME = r"\s*([01]?\d|2[0-3]|24(?![:.](?!00)))(?:[:.]([0-5]\d))?\s*"


class Schedule:
    def __init__(self, hours: Iterable[str] = (), programs: Iterable[str] = ()) -> None:
        self._hours = [span.strip() for typed in hours for span in typed.split(",")]
        self._spans = list(map(_minutes_of, self._hours))
        self._programs = {
            _bare(name): name.strip() for typed in programs for name in typed.split(",")
        }

    def pause(self) -> tuple[Pause, str] | None:
        """Returns why the GPU is not lent now, for the server and in words for its owner."""
        now = time.localtime()
        if not self.includes(60 * now.tm_hour + now.tm_min):
            return "hours", f"it is outside your lending hours, {', '.join(self._hours)}"
        program = self._running_program()
        return ("program", f"{program} is running") if program else None

    def includes(self, minute: int) -> bool:
        within = ((minute - start) % _DAY < length for start, length in self._spans)
        return not self._spans or any(within)

    def _running_program(self) -> str | None:
        if not self._programs:
            return None
        import psutil  # Only some lenders need it.

        names = set()
        for process in psutil.process_iter(["name", "cmdline", "status"]):
            if process.info["status"] != psutil.STATUS_ZOMBIE:
                # Linux cuts a name to 15 characters, so a game under Wine shows only in its
                # command.
                names |= {process.info["name"] or "", *(process.info["cmdline"] or ())[:1]}
        running = set(map(_bare, names)) - {""}
        return next((typed for name, typed in self._programs.items() if name in running), None)


def _minutes_of(span: str) -> tuple[int, int]:
    """Returns the minute of the day at which a span starts, and its length."""
    if found := re.fullmatch(f"{_TIME}[-\u2013]{_TIME}", span):
        start, end = (60 * int(found[at]) + int(found[at + 1] or 0) for at in (1, 3))
        if start != end:
            return start, (end - start) % _DAY or _DAY
    raise SetupError("--hours: should be two different times of day, as in 22:00-07:00.")


def _bare(program: str) -> str:
    """A Windows path takes both kinds of slash."""
    return PureWindowsPath(program.strip()).name.casefold().removesuffix(".exe")
